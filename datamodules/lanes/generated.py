"""Generated road videos, kept as a dataset in VIL-100's layout."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, override

from PIL import Image
from platformdirs import user_cache_path

from rehearse.core.console import track_progress
from rehearse.core.files import ensure_directory, write_text_atomically
from rehearse.core.validation import require_positive
from rehearse.datamodules.lanes.module import LaneData
from rehearse.datamodules.lanes.road_renderer import HEIGHT, WIDTH, Road
from rehearse.datamodules.lanes.varied_road import VariedRoad

ROADS_VERSION = 1  # raise it when the roads change, so that old ones are not reused
OCCLUDED_FRACTION = 0.5  # a lane is labelled as occluded when this much of it is hidden
# VIL-100's line types
SOLID = 1
DASHED = 2


class GeneratedRoads(LaneData):
    """Road videos that are drawn here, once, and kept.

    Args:
        train_videos: How many to train and validate on.
        test_videos: How many others to test on.
        frames: In each video, at ten a second.
        varied: Whether to add other lenses, barriers, seams and unpainted edges, as real roads have.
        spray: Whether to add splashes, which hide lanes in a way that only earlier frames can make up for.
        root: Where to keep them. By default in the user's cache directory. If it holds a dataset, that is used.
    """

    def __init__(
        self,
        train_videos: int = 300,
        test_videos: int = 40,
        frames: int = 20,
        varied: bool = False,
        spray: bool = False,
        root: Path | None = None,
        **kwargs: Any,
    ) -> None:
        require_positive("data", train_videos=train_videos, test_videos=test_videos, frames=frames)
        name = f"{train_videos}+{test_videos}x{frames}-v{ROADS_VERSION}"
        if varied:
            name += "-varied"
        if spray:
            name += "-spray"
        self.spray = spray
        self.road_class = VariedRoad if varied else Road
        self.root = root or user_cache_path("rehearse") / "roads" / name
        self.video_counts = {"train": train_videos, "test": test_videos}
        self.frames = frames
        super().__init__(root=self.root, **kwargs)

    @override
    def prepare_data(self) -> None:
        if self.trainer.state.fn != "predict":
            ensure_directory(self.root, self._write)

    def _write(self, root: Path) -> None:
        (root / "data").mkdir(parents=True)
        total = sum(self.video_counts.values())
        with ThreadPoolExecutor(os.cpu_count()) as pool, track_progress("Generating roads", total) as advance:
            for split, video_count in self.video_counts.items():
                list_lines = []
                for lines in pool.map(partial(self._write_video, root, split), range(video_count)):
                    list_lines += lines
                    advance(1)
                write_text_atomically(root / "data" / f"{split}.txt", "".join(list_lines))

    def _write_video(self, root: Path, split: str, video_index: int) -> list[str]:
        video = f"{split}_{video_index:04}"
        lines = []
        for directory in ("JPEGImages", "Json"):
            (root / directory / video).mkdir(parents=True)
        road = self.road_class([split == "test", video_index], self.spray)
        for index, (image, markings) in enumerate(road.render_frames(self.frames)):
            name = f"{video}/{3 * index:05}.jpg"
            Image.fromarray(image).save(root / "JPEGImages" / name, quality=85)
            lanes = [
                {
                    "id": marking.line_index + 1,
                    "lane_id": marking.line_index + 1,
                    "attribute": DASHED if marking.dashed else SOLID,
                    "occlusion": int(marking.hidden_fraction >= OCCLUDED_FRACTION),
                    "points": marking.points.round(2).tolist(),
                }
                for marking in markings
            ]
            info = {"height": HEIGHT, "width": WIDTH, "image_path": name}
            (root / "Json" / f"{name}.json").write_text(json.dumps({"info": info, "annotations": {"lane": lanes}}))
            lines.append(f"/JPEGImages/{name}\n")
        return lines
