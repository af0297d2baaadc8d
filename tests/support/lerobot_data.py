"""Miniature LeRobot datasets, written without LeRobot, as users' own scripts write them."""

import io
import json

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

FPS = 10
CAMERA = "observation.images.top"


def make_image(episode, frame, camera=0, size=(32, 48)):
    """A flat color that tells which image it is, even after lossy coding."""
    return np.full((*size, 3), (20 + 10 * (frame % 22), 30 + 40 * (episode % 5), 60 + 90 * camera), np.uint8)


def make_trajectory(episode, frames, size=3):
    phase = np.random.default_rng(episode).uniform(0, 6, size)
    return (np.sin(np.arange(frames)[:, None] / 4 + phase) * np.arange(1, size + 1) + episode).astype(np.float32)


def write_video(path, images, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w", options={"movflags": "faststart"}) as container:
        stream = container.add_stream("libx264", rate=FPS, options={"crf": "8", "g": "6", "bf": "2"} | options)
        stream.height, stream.width = images[0].shape[:2]
        for pixels in images:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode())


def write_table(path, columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)


def edit_info(root, change):
    path = root / "meta" / "info.json"
    info = json.loads(path.read_text())
    change(info)
    path.write_text(json.dumps(info))


def edit_column(path, name, change):
    columns = pq.read_table(path).to_pydict()
    columns[name] = change(columns[name])
    write_table(path, columns)


def write_dataset(
    root,
    version=3,
    lengths=(14, 11, 12),
    cameras=(CAMERA,),
    storage="video",
    states=("observation.state",),
    action="action",
):
    """The state trails the action by one frame. Further states are offset by 100 each."""
    tables = []
    listing = []
    for episode, length in enumerate(lengths):
        motion = make_trajectory(episode, length + 1)
        first = sum(lengths[:episode])
        table = {key: (motion[:-1] + 100 * index).tolist() for index, key in enumerate(states)}
        table |= {action: motion[1:].tolist(), "timestamp": [frame / FPS for frame in range(length)]}
        table |= {"frame_index": list(range(length)), "episode_index": [episode] * length}
        row = {"episode_index": episode, "length": length, "data/chunk_index": 0, "data/file_index": 0}
        for camera, key in enumerate(cameras):
            images = [make_image(episode, frame, camera) for frame in range(length)]
            if storage == "image":
                table[key] = [{"bytes": _png(pixels), "path": None} for pixels in images]
            elif version == 2:
                write_video(root / f"videos/chunk-000/{key}/episode_{episode:06}.mp4", images)
            index = {
                "chunk_index": 0,
                "file_index": 0,
                "from_timestamp": first / FPS,
                "to_timestamp": (first + length) / FPS,
            }
            row |= {f"videos/{key}/{name}": value for name, value in index.items()}
        tables.append(table)
        listing.append(row)
    (root / "meta").mkdir(parents=True)
    if version == 2:
        for episode, table in enumerate(tables):
            write_table(root / f"data/chunk-000/episode_{episode:06}.parquet", table)
        lines = [json.dumps({"episode_index": row["episode_index"], "length": row["length"]}) for row in listing]
        (root / "meta/episodes.jsonl").write_text("\n".join(lines) + "\n")
    else:
        write_table(root / "data/chunk-000/file-000.parquet", {k: [x for t in tables for x in t[k]] for k in tables[0]})
        write_table(root / "meta/episodes/chunk-000/file-000.parquet", {k: [r[k] for r in listing] for k in listing[0]})
        for camera, key in enumerate(cameras if storage == "video" else ()):
            images = [make_image(e, frame, camera) for e, length in enumerate(lengths) for frame in range(length)]
            write_video(root / f"videos/{key}/chunk-000/file-000.mp4", images)
    features = {
        key: {"dtype": "float32", "shape": [3], "names": ["waist", "elbow", "gripper"]} for key in (*states, action)
    }
    features |= {key: {"dtype": storage, "shape": [32, 48, 3]} for key in cameras}
    info = {"codebase_version": "v3.0" if version == 3 else "v2.1", "fps": FPS, "features": features}
    (root / "meta/info.json").write_text(json.dumps(info, indent=1))
    return root


def _png(pixels):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "png")
    return buffer.getvalue()
