"""One or more LeRobot datasets, opened as one list of episodes with one set of policy features."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from rehearse.core.formatting import describe_differences, format_truncated_list
from rehearse.datamodules.lerobot.episodes import EpisodeReader, EpisodeTable
from rehearse.datamodules.lerobot.features import (
    ACTION,
    FeatureKeys,
    KeyOverrides,
    PolicyFeature,
    PolicyFeatures,
    get_camera_name,
    get_camera_names,
    get_value_names,
    has_placeholder_names,
    select_features,
)
from rehearse.datamodules.lerobot.frame_cache import CachedFrameReader
from rehearse.datamodules.lerobot.frame_reader import FrameReader
from rehearse.datamodules.lerobot.image_reader import ImageFrameReader
from rehearse.datamodules.lerobot.image_reduction import build_reduction, matches_camera
from rehearse.datamodules.lerobot.metadata import Metadata
from rehearse.datamodules.lerobot.selection import EpisodeSelection
from rehearse.datamodules.lerobot.video_reader import Backend, VideoFrameReader, require_backend
from rehearse.errors import UserError
from rehearse.storage.lineage import compute_digest


@dataclass
class Episode:
    """A recording with its features arranged as the policy expects them.

    Attributes:
        index: Its index among all the datasets. Each dataset's indices follow the previous dataset's.
        table: Its rows as they are stored.
        arrays: The (frames, size) values of each vector feature, in the policy's joint order.
        cameras: A reader for each camera, in the policy's order.
        active_frames: The frames that remain after trimming.
    """

    index: int
    table: EpisodeTable
    arrays: dict[str, NDArray[np.float32]]
    cameras: list[CachedFrameReader]
    active_frames: range

    def __len__(self) -> int:
        return len(self.table)

    @cached_property
    def digest(self) -> int:
        """Identifies the recording across formats, renumbering, re-encoding, joint order and the choice of inputs."""
        actions = self.arrays[ACTION]
        parts = sorted(column.tobytes() for column in actions.T)
        if (actions == actions[0]).all():  # constant actions alone would make unrelated recordings equal
            parts += [self.table.checksum.encode(), *(camera.source.signature.encode() for camera in self.cameras)]
        return compute_digest(b"".join(parts))

    @property
    def lineage_digests(self) -> tuple[int, int]:
        """The digest, and the one that format 1 checkpoints recorded."""
        return self.digest, int(self.table.checksum, 16) >> 1

    def get_sample_frames(self) -> NDArray[np.int64]:
        """Return the active frames that have an image from every camera."""
        frames = np.array(self.active_frames, np.int64)
        for camera in self.cameras:
            frames = frames[camera.source.has_image[frames]]
        return frames


@dataclass(frozen=True)
class ReadOptions:
    """How to read each dataset. The fields are flags of `LeRobotData`, except these two.

    Attributes:
        trained_features: The features of a checkpoint, which decide keys and their order.
        faults: If given, episodes with non-finite values or unusable cameras are skipped and described here by index.
    """

    keys: KeyOverrides = field(default_factory=KeyOverrides)
    image_crop: Mapping[str, list[int]] = field(default_factory=dict)
    image_size: list[int] | None = None
    video_backend: Backend = "pyav"
    trained_features: PolicyFeatures | None = None
    faults: dict[int, str] | None = None


class Recordings:
    """The episodes of the datasets that have been added.

    Attributes:
        features: The policy's inputs and output, as the first dataset defines them.
        unused_keys: What the datasets have and the policy does not see.
        mismatches: Counts of the irregularities that were handled, by camera and description.
    """

    def __init__(self, options: ReadOptions) -> None:
        self.options = options
        self.datasets: list[Metadata] = []
        self.episodes: list[Episode] = []
        self.features: PolicyFeatures = {}
        self.unused_keys: list[str] = []
        self.mismatches: dict[tuple[str, str], Counter[int]] = defaultdict(Counter)

    @property
    def fps(self) -> float:
        return self.datasets[0].fps

    def add_dataset(self, metadata: Metadata, selection: EpisodeSelection, index_offset: int = 0) -> None:
        reference = self.features or self.options.trained_features or {}
        keys = select_features(metadata, self.options.keys, reference)
        vector_keys = list(dict.fromkeys(key for keys in keys.vectors.values() for key in keys))
        tables = EpisodeReader(metadata, vector_keys, selection).read(require_finite=self.options.faults is None)
        camera_keys = _order_cameras(keys.cameras, reference)
        readers = self._open_cameras(metadata, camera_keys, tables, index_offset)
        tables = [table for table in tables if table.index in readers]
        if not tables:
            return

        features = _describe_vectors(metadata, keys, tables[0])
        column_orders = {name: _align_joints(feature, reference.get(name)) for name, feature in features.items()}
        for key, reader in zip(camera_keys, readers[tables[0].index], strict=True):
            features[get_camera_name(key)] = _describe_camera(key, reader)
        if self.datasets:
            self._require_compatible(metadata, features)
        self.features = self.features or features
        self.datasets.append(metadata)
        self.unused_keys = list(dict.fromkeys([*self.unused_keys, *keys.unused]))

        for table in tables:
            arrays = {
                name: np.ascontiguousarray(table.concatenate_features(source_keys)[:, column_orders[name]])
                for name, source_keys in keys.vectors.items()
            }
            episode = Episode(table.index + index_offset, table, arrays, readers[table.index], range(len(table)))
            self.episodes.append(episode)
            for key, reader in zip(camera_keys, episode.cameras, strict=True):
                for description, count in reader.source.mismatches.items():
                    self.mismatches[key, description][episode.index] += count

    def _open_cameras(
        self, metadata: Metadata, camera_keys: list[str], tables: list[EpisodeTable], index_offset: int
    ) -> dict[int, list[CachedFrameReader]]:
        """Return each episode's readers, by its index in its own dataset."""
        for name in self.options.image_crop:
            if not any(matches_camera(name, get_camera_name(key)) for key in camera_keys):
                raise UserError(f"--data.image_crop has {name}. Choose from {', '.join(camera_keys) or 'nothing'}.")
        readers: dict[int, list[CachedFrameReader]] = {table.index: [] for table in tables}
        for key in camera_keys:
            is_video = key in metadata.get_keys_of_type("video")
            if is_video:
                require_backend(self.options.video_backend)
                _check_video_spans(metadata, key, tables)
            first_reader = None
            for table in tables:
                try:
                    if table.index in readers:
                        reader = self._open_camera(metadata, key, table, is_video)
                        first_reader = first_reader or reader
                        _require_same_size(reader, first_reader, table.index)
                        readers[table.index].append(reader)
                except UserError as error:
                    if self.options.faults is None:
                        raise
                    self.options.faults[table.index + index_offset] = str(error)
                    del readers[table.index]
        return readers

    def _open_camera(self, metadata: Metadata, key: str, table: EpisodeTable, is_video: bool) -> CachedFrameReader:
        source: FrameReader
        if is_video:
            span = metadata.get_video_span(table.index, key)
            source = VideoFrameReader(span, table, metadata.fps, self.options.video_backend)
        else:
            source = ImageFrameReader(metadata.root, table, metadata.source_keys[key])
        reduction = build_reduction(
            get_camera_name(key), source.shape, self.options.image_crop, self.options.image_size
        )
        return CachedFrameReader(source, reduction)

    def _require_compatible(self, metadata: Metadata, features: PolicyFeatures) -> None:
        first = self.datasets[0]
        pair = f"{first.root} and {metadata.root}"
        if not math.isclose(metadata.fps, first.fps, rel_tol=FPS_TOLERANCE):
            raise UserError(f"{pair} have different fps, {first.fps:g} and {metadata.fps:g}. Use datasets of one rate.")
        if conflicts := describe_feature_conflicts(self.features, features):
            raise UserError(
                f"{pair} have different features: {format_truncated_list(conflicts, 4, '; ')}. --data.rename_map "
                "matches names, --data.image_size matches image sizes, and --data.camera_keys leaves a camera out."
            )


FPS_TOLERANCE = 0.002  # 29.97 counts as 30


def describe_feature_conflicts(expected: PolicyFeatures, actual: PolicyFeatures) -> list[str]:
    """Compare shapes, crops and joint names. Joint order has been aligned already."""

    def describe(feature: PolicyFeature) -> str:
        description = f"of shape {feature['shape']}"
        if feature.get("crop"):
            description += f", cropped to {feature['crop']} of {feature['source_shape'][1:]}"
        return description

    conflicts = describe_differences(
        {name: describe(feature) for name, feature in expected.items()},
        {name: describe(feature) for name, feature in actual.items()},
    )
    if conflicts:
        return conflicts
    for name, feature in expected.items():
        if not have_same_joints(feature, actual[name]):
            old, new = (format_truncated_list(side["names"]) for side in (feature, actual[name]))
            conflicts.append(f"the joints of {name} were {old} and are now {new}")
    return conflicts


def have_same_joints(first: PolicyFeature, second: PolicyFeature) -> bool:
    """A dataset without joint names matches any of the same size."""
    if first["shape"] != second["shape"]:
        return False
    is_unnamed = has_placeholder_names(first["names"]) or has_placeholder_names(second["names"])
    return is_unnamed or list(map(_normalize_joint_name, first["names"])) == list(
        map(_normalize_joint_name, second["names"])
    )


def _normalize_joint_name(name: str) -> str:
    """LeRobot has called the same motor both "main_gripper" and "gripper.pos"."""
    return name.lower().removeprefix("main_").removesuffix(".pos")


def _align_joints(feature: PolicyFeature, reference: PolicyFeature | None) -> list[int]:
    """Put `feature["names"]` in the reference's order if they are the same joints, and return the column order."""
    names = list(map(_normalize_joint_name, feature["names"]))
    reference_names = list(map(_normalize_joint_name, reference["names"])) if reference else []
    if sorted(names) != sorted(reference_names) or len(set(names)) < len(names):
        return list(range(len(names)))
    order = [names.index(name) for name in reference_names]
    feature["names"] = [feature["names"][index] for index in order]
    return order


def _order_cameras(camera_keys: list[str], reference: PolicyFeatures) -> list[str]:
    positions = {name: position for position, name in enumerate(get_camera_names(reference))}
    return sorted(camera_keys, key=lambda key: positions.get(get_camera_name(key), len(positions)))


def _describe_vectors(metadata: Metadata, keys: FeatureKeys, table: EpisodeTable) -> PolicyFeatures:
    features = {}
    for name, source_keys in keys.vectors.items():
        names = get_value_names(metadata, {key: table.vectors[key].shape[1] for key in source_keys})
        features[name] = PolicyFeature(keys=source_keys, shape=[len(names)], names=names)
    return features


def _describe_camera(key: str, reader: CachedFrameReader) -> PolicyFeature:
    feature = PolicyFeature(keys=[key], shape=[3, *reader.shape[:2]], names=[])
    if not reader.reduction.is_identity:
        feature["source_shape"] = [3, *reader.source.shape[:2]]
        feature["crop"] = reader.reduction.crop
        feature["size"] = reader.reduction.size
    return feature


def _require_same_size(reader: CachedFrameReader, first_reader: CachedFrameReader, episode_index: int) -> None:
    """A resize makes any frame size usable, but a crop is in the pixels of one size."""
    is_resized = reader.reduction.size is not None and reader.reduction.crop is None
    if not is_resized and reader.source.shape != first_reader.source.shape:
        height, width = reader.source.shape[:2]
        first_height, first_width = first_reader.source.shape[:2]
        raise UserError(
            f"{reader.source.path} (episode {episode_index}) is {height}x{width}, but {first_reader.source.path} is "
            f"{first_height}x{first_width}. Give --data.image_size, or leave it out with --data.exclude_episodes."
        )


def _check_video_spans(metadata: Metadata, key: str, tables: list[EpisodeTable]) -> None:
    """Reject a camera that has no video at all, and different episodes that claim the same frames."""
    spans = sorted(
        ((metadata.get_video_span(table.index, key), table) for table in tables), key=lambda pair: pair[0][:2]
    )
    if spans and not any(span.path.is_file() for span, _ in spans):
        cause = (
            "Copy the dataset again" if metadata.info.get("video_path") else f"Set video_path in {metadata.info_path}"
        )
        raise UserError(
            f"The camera {key} has no videos: {spans[0][0].path} is missing. {cause}, or list the other cameras with "
            "--data.camera_keys."
        )
    for (first_span, first), (second_span, second) in pairwise(spans):
        first_end = math.inf if first_span.end is None else first_span.end
        # One frame of overlap is rounding. Copies of an episode may share their video.
        overlaps = first_span.path == second_span.path and first_end - second_span.start > 1.5 / metadata.fps
        if overlaps and (first.checksum, first_span) != (second.checksum, second_span):
            raise UserError(
                f"Episodes {first.index} and {second.index} overlap in {first_span.path}, from {second_span.start:.2f} "
                "s. Correct meta/episodes, which a faulty merge can leave like this, or leave out the episodes that "
                "the video does not show with --data.exclude_episodes."
            )
