"""Range checks for settings. `section` is the flag's prefix, such as "model". A value of None always passes."""

import math

from rehearse.errors import UserError


def require_positive(section: str, **values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not 0 < value < math.inf:
            raise UserError(f"--{section}.{name} must be above 0, but is {value}.")


def require_non_negative(section: str, **values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not 0 <= value < math.inf:
            raise UserError(f"--{section}.{name} must be 0 or more, but is {value}.")


def require_fraction(section: str, **values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not 0 <= value < 1:
            raise UserError(f"--{section}.{name} must be at least 0 and below 1, but is {value}.")


def require_at_most(section: str, limit: int, **values: float | None) -> None:
    for name, value in values.items():
        if value is not None and value > limit:
            raise UserError(f"--{section}.{name} can be at most {limit:,}, but is {value}.")


MAX_PARAMETER_COUNT = 5 * 10**9


def require_parameter_limit(parameter_count: int, flags: str) -> None:
    """Reject a model before its weights are allocated. `flags` names the settings that determine its size."""
    if parameter_count > MAX_PARAMETER_COUNT:
        raise UserError(
            f"The model would have about {parameter_count:,} parameters, and the limit is {MAX_PARAMETER_COUNT:,}. "
            f"Lower {flags}."
        )
