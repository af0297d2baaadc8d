"""What videos and image columns have in common."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from rehearse.core.images import RGBImage


class FrameReader(Protocol):
    """One camera's images of one episode, indexed by row.

    Attributes:
        name: Distinguishes this reader from any other on the machine.
        version: Changes whenever its images may have.
        signature: A cheap hash of the contents, which a copy of the dataset shares.
        has_image: For each row, whether the recording has its image.
        mismatches: Counts of the irregularities that were handled, by description.
    """

    name: str
    version: str
    signature: str
    path: Path
    shape: tuple[int, int, int]
    has_image: NDArray[np.bool_]
    mismatches: Counter[str]

    def __len__(self) -> int: ...

    def decode(self, row: int, with_neighbors: bool) -> Iterator[tuple[int, RGBImage]]:
        """Yield (row, image) for `row` and, if `with_neighbors`, for rows that cost little more to decode."""
