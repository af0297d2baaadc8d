"""Reading lanes from the label files of each dataset."""

import io
import json
import pickle
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rehearse.core.files import wrap_read_errors
from rehearse.errors import UserError

type Lane = NDArray[np.float64]  # (points, 2): x and y in the source image's pixels

MAX_COORDINATE = 1e6
NUMPY_NAMES = {"ndarray", "dtype", "_reconstruct", "_frombuffer", "scalar"}
NUMPY_MODULES = {"numpy", *(f"numpy.{core}.{part}" for core in ("core", "_core") for part in ("multiarray", "numeric"))}
PLAIN_GLOBALS = {("collections", "OrderedDict"), ("_codecs", "encode"), ("__builtin__", "bytes")}


class Labels(NamedTuple):
    """A frame's lanes.

    Attributes:
        lanes: As labeled.
        occluded: For each lane, whether something covers it. Only VIL-100's JSON says.
        rows: The y values at which TuSimple scores the frame.
    """

    lanes: list[Lane]
    occluded: tuple[bool, ...] = ()
    rows: tuple[float, ...] = ()


def read_lines(path: Path) -> Labels:
    with wrap_read_errors(path, "a list of lanes, each a line of `x y x y ...`"):
        rows = (line.split() for line in path.read_text("utf-8-sig").splitlines())
        return Labels([_parse_lane(np.array(row, float).reshape(-1, 2)) for row in rows if row])


def read_vil100(path: Path) -> Labels:
    with wrap_read_errors(path, "a VIL-100 label"):
        lanes = [lane for lane in json.loads(path.read_bytes())["annotations"]["lane"] or [] if lane["points"]]
        return Labels(
            [_parse_lane(lane["points"]) for lane in lanes], tuple(lane.get("occlusion") == 1 for lane in lanes)
        )


def read_openlane(path: Path) -> Labels:
    """Its points are in no order, and its own scorer sorts them too."""
    with wrap_read_errors(path, "an OpenLane label"):
        lanes = _parse_lanes(np.transpose(lane["uv"]) for lane in json.loads(path.read_bytes())["lane_lines"])
        return Labels([lane[np.argsort(-lane[:, 1], kind="stable")] for lane in lanes])


def read_openlane_v(path: Path) -> Labels:
    with wrap_read_errors(path, "an OpenLane-V label"):
        return Labels(_parse_lanes(read_pickle(path)["lanes"]))


def read_tusimple(path: Path) -> Iterator[tuple[str, Labels]]:
    """Each image's relative path and lanes."""
    with wrap_read_errors(path, "text"):
        lines = path.read_text("utf-8-sig").splitlines()
    for number, line in enumerate(lines, 1):
        if line.strip():
            with wrap_read_errors(f"Line {number} of {path}", "a TuSimple record"):
                record = json.loads(line)
                lanes = _parse_lanes(np.column_stack([xs, record["h_samples"]]) for xs in record["lanes"])
                present = _parse_lanes(lane[lane[:, 0] >= 0] for lane in lanes)
                yield record["raw_file"].strip(" /"), Labels(present, rows=tuple(record["h_samples"]))


def read_pickle(path: Path) -> Any:
    """Only NumPy arrays and plain containers, so that the file cannot run code."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if (module in NUMPY_MODULES and name in NUMPY_NAMES) or (module, name) in PLAIN_GLOBALS:
                return super().find_class(module.replace("numpy.core", "numpy._core"), name)
            raise UserError(
                f"{path} names {module}.{name}, which could run code, so it was not opened. Get the dataset again."
            )

    return Unpickler(io.BytesIO(path.read_bytes())).load()


def _parse_lanes(lanes: Iterable[Any]) -> list[Lane]:
    return [_parse_lane(points) for points in lanes if np.size(points)]


def _parse_lane(points: Any) -> Lane:
    lane = np.asarray(points, np.float64)
    if lane.ndim != 2 or lane.shape[1] != 2 or not (np.abs(lane) < MAX_COORDINATE).all():
        raise ValueError("a lane must be pairs of pixel coordinates")
    return lane
