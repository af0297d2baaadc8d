"""What a checkpoint and its ancestors were trained on, by content."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from xxhash import xxh3_64_intdigest

type Digests = NDArray[np.int64]


def compute_digest(content: bytes) -> int:
    """Return a 63-bit hash, which fits a signed integer tensor."""
    return xxh3_64_intdigest(content) >> 1


def _to_sorted_array(digests: ArrayLike = ()) -> Digests:
    values = np.sort(np.asarray(digests, np.int64), axis=None)  # `np.unique` hashes, which is far slower here
    return values[np.diff(values, prepend=-1) != 0]


@dataclass(frozen=True)
class Lineage:
    """Digests of episodes, lane frames or poem lines.

    Attributes:
        trained: Sorted digests of everything that the weights have been trained on.
        held_out: Sorted digests of what an ancestor held out. Descendants keep them out of training.
        is_complete: False if an ancestor did not record its data, so that nothing is known to be unseen.
    """

    trained: Digests = field(default_factory=_to_sorted_array)
    held_out: Digests = field(default_factory=_to_sorted_array)
    is_complete: bool = True

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> Lineage:
        return cls(_to_sorted_array(saved["trained"]), _to_sorted_array(saved["held_out"]), bool(saved["is_complete"]))

    def to_dict(self) -> dict[str, Any]:
        return {
            "trained": torch.from_numpy(self.trained),
            "held_out": torch.from_numpy(self.held_out),
            "is_complete": self.is_complete,
        }

    def extend(self, trained: ArrayLike, held_out: ArrayLike = ()) -> Lineage:
        """Return the lineage of a run that starts from this one."""
        all_trained = _to_sorted_array(np.append(self.trained, np.asarray(trained, np.int64)))
        all_held_out = np.union1d(self.held_out, _to_sorted_array(held_out))
        return Lineage(all_trained, all_held_out[~_search_sorted(all_trained, all_held_out)], self.is_complete)

    def is_trained(self, digests: ArrayLike) -> NDArray[np.bool_]:
        return _search_sorted(self.trained, digests)

    def is_held_out(self, digests: ArrayLike) -> NDArray[np.bool_]:
        return _search_sorted(self.held_out, digests)

    def get_held_out_status(self, is_unseen: bool) -> bool | None:
        """Return `held_out` for results.json, given whether the evaluated data is absent from `trained`."""
        if is_unseen and not self.is_complete:
            return None
        return is_unseen


def _search_sorted(sorted_digests: Digests, digests: ArrayLike) -> NDArray[np.bool_]:
    queries = np.asarray(digests, np.int64)
    if not len(sorted_digests):
        return np.zeros(queries.shape, bool)
    order = queries.argsort()  # sorted queries keep a search of millions of digests in the CPU's cache
    positions = np.empty_like(order)
    positions[order] = sorted_digests.searchsorted(queries[order])
    return sorted_digests.take(positions, mode="clip") == queries
