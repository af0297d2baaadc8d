"""Requests to the Hugging Face Hub, with retries and one message for each kind of failure."""

import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from httpx2 import HTTPError
from huggingface_hub import constants, errors, snapshot_download

from rehearse.errors import UserError

MAX_TIMEOUT_SECONDS = 86_400
RETRY_DELAYS_SECONDS = (0.5, 2, 5)
TRANSIENT_STATUS_CODES = (408, 429, 500, 502, 503, 504)


def call_hub[T](request: Callable[[], T], description: str, hint: str) -> T:
    """Return `request()`, retrying transient failures.

    Args:
        request: A call of `huggingface_hub`.
        description: The repository, as in "dataset user/name".
        hint: A remedy to append to the error message.
    """
    # $HF_HUB_ETAG_TIMEOUT is often set to years, meaning never, which overflows the HTTP client's socket wait.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT_SECONDS)
    try:
        for delay in RETRY_DELAYS_SECONDS:
            try:
                return request()
            except HTTPError, errors.LocalEntryNotFoundError:
                if not _is_transient(sys.exception()):
                    raise
                time.sleep(delay)
        return request()
    except errors.GatedRepoError as error:
        raise UserError(
            f"The {description} is gated. Request access on its Hub page, and run `hf auth login`."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise UserError(f"The {description} does not exist. Give --data.revision one that it has.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise UserError(
            f"The Hub has no {description} that you may access. Check the id, or run `hf auth login`. {hint}"
        ) from error
    except (HTTPError, errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled) as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0][:150]
        raise UserError(
            f"The request to the Hub for the {description} failed ({reason}). Check the network and `hf auth login`, "
            f"and try again. {hint}"
        ) from error


def download_snapshot(repo_id: str, repo_type: str, revision: str | None, patterns: list[str], hint: str) -> Path:
    """Return the cached directory that holds the files matching `patterns`. Offline, an earlier download is used."""
    description = f"{repo_type} {repo_id}"
    if revision:
        description += f" at revision {revision}"
    request = partial(snapshot_download, repo_id, repo_type=repo_type, revision=revision, allow_patterns=patterns)
    return Path(call_hub(request, description, hint))


def _is_transient(error: BaseException | None) -> bool:
    if isinstance(error, errors.LocalEntryNotFoundError):  # raised in place of the request's own error
        return _is_transient(error.__cause__)
    if isinstance(error, errors.HfHubHTTPError):
        return error.response.status_code in TRANSIENT_STATUS_CODES
    return isinstance(error, HTTPError)
