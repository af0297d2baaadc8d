"""The datasets' directories, as they are downloaded."""

from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from pathlib import Path, PurePosixPath
from typing import ClassVar, Literal, NamedTuple

from rehearse.core.config import parse_yaml
from rehearse.core.files import wrap_read_errors
from rehearse.datamodules.lanes import labels
from rehearse.datamodules.lanes.labels import Labels
from rehearse.errors import UserError

type Split = Literal["train", "val", "test"]


class Video(NamedTuple):
    """Consecutive frames, each named by its image's path below the dataset's image directory. A still has one."""

    dataset: DatasetLayout
    frames: list[str]

    @property
    def scene(self) -> str:
        """Videos of one scene look alike, so they stay on one side of a split."""
        return self.frames[0].rpartition("/")[0]


class DatasetLayout:
    """One dataset on disk. Nothing here writes to it.

    Attributes:
        name: As the papers spell it.
        marker_patterns: Globs below the root, any of which identifies this layout.
        crop: The fraction of the image's height, from the top, that is sky.
        protocol: The scorer that the benchmark uses: C is CULane's tool, and R is RVLD's.
        has_single_images: Whether its frames are too far apart to be a video.
        has_dense_points: Whether a lane's points are so close and noisy that they are downsampled before fitting.
    """

    name: ClassVar[str]
    marker_patterns: ClassVar[tuple[str, ...]]
    crop: float
    protocol: ClassVar[Literal["C", "R"]] = "C"
    has_dense_points: ClassVar[bool] = False
    has_single_images: ClassVar[bool] = False
    image_directory: ClassVar[str] = ""

    def __init__(self, root: Path) -> None:
        self.root = root

    def list_videos(self, split: Split) -> list[Video]:
        """Empty if the dataset has no such split."""
        raise NotImplementedError

    def get_image_path(self, frame: str) -> Path:
        return self.root / self.image_directory / frame

    def get_label_path(self, frame: str) -> Path:
        raise NotImplementedError

    def read_labels(self, frame: str) -> Labels:
        return labels.read_lines(self.get_label_path(frame))

    def get_canvas_size(self, width: int, height: int) -> tuple[int, int]:
        """The size at which a frame of this size is scored."""
        return width, height

    def _group_by_directory(self, frames: Iterable[str]) -> list[Video]:
        ordered = sorted(set(frames), key=lambda frame: (frame.rpartition("/")[0], len(frame), frame))
        return [Video(self, list(video)) for _, video in groupby(ordered, lambda frame: frame.rpartition("/")[0])]

    def _find_frames(self, pattern: str) -> Iterator[str]:
        directory = self.root / self.image_directory
        return (path.relative_to(directory).as_posix() for path in directory.glob(pattern) if path.name[0] != ".")


class OpenLane(DatasetLayout):
    name = "OpenLane"
    marker_patterns = ("lane3d_1000", "lane3d_300")
    image_directory = "images"
    crop = 480 / 1280
    has_dense_points = True
    directories: ClassVar = {"train": "training", "test": "validation"}  # papers report on the validation segments

    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self.label_directory = root / ("lane3d_1000" if (root / "lane3d_1000").is_dir() else "lane3d_300")

    def list_videos(self, split: Split) -> list[Video]:
        """The labels list the frames, as some images have none."""
        paths = (
            self.label_directory.glob(f"{self.directories[split]}/*/[!.]*.json") if split in self.directories else ()
        )
        return self._group_by_directory(
            path.relative_to(self.label_directory).with_suffix(".jpg").as_posix() for path in paths
        )

    def get_label_path(self, frame: str) -> Path:
        return (self.label_directory / frame).with_suffix(".json")

    def read_labels(self, frame: str) -> Labels:
        return labels.read_openlane(self.get_label_path(frame))


class OpenLaneV(DatasetLayout):
    name = "OpenLane-V"
    marker_patterns = ("OpenLane-V/list",)
    image_directory = "images"
    crop = OpenLane.crop
    protocol = "R"

    def list_videos(self, split: Split) -> list[Video]:
        directory = OpenLane.directories.get(split)
        path = self.root / "OpenLane-V" / "list" / f"datalist_video_{directory}.pickle"
        if not path.exists():
            return []
        with wrap_read_errors(path, "a map from videos to their frames"):
            listed = labels.read_pickle(path).values()
            return [
                Video(self, [validate_relative_path(f"{directory}/{name}.jpg", path) for name in names])
                for names in listed
                if names
            ]

    def get_label_path(self, frame: str) -> Path:
        return (self.root / "OpenLane-V" / "label" / frame).with_suffix(".pickle")

    def read_labels(self, frame: str) -> Labels:
        return labels.read_openlane_v(self.get_label_path(frame))

    def get_canvas_size(self, width: int, height: int) -> tuple[int, int]:
        return 960, 640


class VIL100(DatasetLayout):
    name = "VIL-100"
    marker_patterns = ("JPEGImages",)
    image_directory = "JPEGImages"
    crop = 0.35

    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self.json_directory = next((root / name for name in ("Json", "JSON") if (root / name).is_dir()), None)

    def list_videos(self, split: Split) -> list[Video]:
        if (path := self.root / "data" / f"{split}.txt").exists():
            return self._group_by_directory(frame.removeprefix("JPEGImages/") for frame in _read_image_list(path))
        if not (path := self.root / "data" / "db_info.yaml").exists():
            return []
        with wrap_read_errors(path, "a list of sequences"):
            sequences = parse_yaml(path.read_text("utf-8-sig"), str(path))["sequences"]
            names = {str(sequence["name"]) for sequence in sequences if sequence["set"] == split}
        videos = [video for video in self._group_by_directory(self._find_frames("*/*.jpg")) if video.scene in names]
        if missing_names := names - {video.scene for video in videos}:
            raise UserError(
                f"{self.get_image_path(min(missing_names))} is missing. Restore it, or remove it from {path}."
            )
        return videos

    def get_label_path(self, frame: str) -> Path:
        if self.json_directory:
            return self.json_directory / f"{frame}.json"
        return (self.root / "txt" / "anno_txt" / frame).with_suffix(".lines.txt")

    def read_labels(self, frame: str) -> Labels:
        read: Callable[[Path], Labels] = labels.read_vil100 if self.json_directory else labels.read_lines
        return read(self.get_label_path(frame))


class CULane(DatasetLayout):
    name = "CULane"
    marker_patterns = ("driver_*frame",)
    crop = 270 / 590
    has_single_images = True

    def list_videos(self, split: Split) -> list[Video]:
        lists = (self.root / "list" / f"{split}{suffix}.txt" for suffix in ("", "_gt"))
        path = next(filter(Path.exists, lists), None)
        return [Video(self, [frame]) for frame in dict.fromkeys(_read_image_list(path))] if path else []

    def get_label_path(self, frame: str) -> Path:
        return self.get_image_path(frame).with_suffix(".lines.txt")


class TuSimple(DatasetLayout):
    """Only the last frame of each clip has a label, so its clips are stills."""

    name = "TuSimple"
    crop = 160 / 720
    has_single_images = True
    marker_patterns = ("label_data_*.json", "test_label.json", "train_set/label_data_*.json", "test_set/clips", "clips")
    files: ClassVar = {"train": "label_data_*.json", "test": "test_label.json"}

    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self.records: dict[str, tuple[Path, Labels]] = {}

    def list_videos(self, split: Split) -> list[Video]:
        if split == "val":
            return []
        directory = f"{split}_set/" if (self.root / f"{split}_set").is_dir() else ""
        paths = sorted(self.root.glob(directory + self.files[split])) or sorted(self.root.glob(self.files[split]))
        if not paths and split == "train":  # a subset may name its label file freely
            paths = sorted(set(self.root.glob("[!.]*.json")) - set(self.root.glob("test_*.json")))
        records = {
            validate_relative_path(directory + name, path): (path, lanes)
            for path in paths
            for name, lanes in labels.read_tusimple(path)
        }
        self.records |= records
        return [Video(self, [frame]) for frame in records]

    def get_label_path(self, frame: str) -> Path:
        return self.records[frame][0]

    def read_labels(self, frame: str) -> Labels:
        return self.records[frame][1]


LAYOUTS = (OpenLaneV, OpenLane, VIL100, CULane, TuSimple)  # OpenLane-V first, as it lies inside OpenLane's directory


def open_dataset(root: Path, name: str | None = None) -> DatasetLayout:
    """`name` chooses among the layouts that a directory holds."""

    def normalize_name(text: str) -> str:
        return "".join(filter(str.isalnum, text.lower()))

    layouts = [layout for layout in LAYOUTS if name is None or normalize_name(name) == normalize_name(layout.name)]
    known = ", ".join(f"{layout.name} ({layout.marker_patterns[0]})" for layout in layouts or LAYOUTS)
    if not layouts:
        raise UserError(f"There is no dataset format {name}. The known ones are {known}.")
    if not root.is_dir():
        raise UserError(f"There is no directory at {root}. Give --data.root the directory of one of {known}.")
    for layout in layouts:
        if any(any(root.glob(pattern)) for pattern in layout.marker_patterns):
            return layout(root)
    raise UserError(f"{root} is laid out as no known dataset. Give --data.root the directory of one of {known}.")


def validate_relative_path(frame: str, list_path: Path) -> str:
    """Normalize a frame's name. It is also its prediction's path, which must stay inside the output directory."""
    path = PurePosixPath(frame.replace("\\", "/").lstrip("/"))
    if ".." in path.parts:
        raise UserError(f"{list_path} names {frame}, which is outside the dataset. Remove that entry.")
    return str(path)


def _read_image_list(path: Path) -> list[str]:
    """The image in each line of a list. Masks and flags may follow it."""
    with wrap_read_errors(path, "a list of images in UTF-8"):
        lines = [line.strip() for line in path.read_text("utf-8-sig").splitlines()]
    return [validate_relative_path("".join(line.partition(".jpg")[:2]), path) for line in lines if line]
