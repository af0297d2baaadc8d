"""Write a dataset of many episodes and three cameras from a small v2.1 one, to time commands at scale.

Videos are linked, not copied. Actions and states get a small shift in each episode, so that none is a duplicate.

    python benchmarks/large_dataset.py SOURCE OUTPUT [--episodes 500]
"""

import argparse
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

CAMERAS = ("observation.images.front", "observation.images.left", "observation.images.right")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--episodes", type=int, default=500)
    options = parser.parse_args()
    tables = [pq.read_table(path) for path in sorted(options.source.glob("data/*/*.parquet"))]
    videos = sorted(options.source.absolute().glob("videos/*/*/*.mp4"))
    for directory in ("meta", "data/chunk-000", *(f"videos/chunk-000/{camera}" for camera in CAMERAS)):
        (options.output / directory).mkdir(parents=True)

    episode_lines = []
    for index in range(options.episodes):
        table = tables[index % len(tables)]
        columns = {name: table[name] for name in ("timestamp", "frame_index")} | {"episode_index": [index] * len(table)}
        for name in ("action", "observation.state"):
            columns[name] = list(np.array(table[name].to_pylist(), np.float32) + 1e-5 * index)
        pq.write_table(pa.table(columns), options.output / f"data/chunk-000/episode_{index:06}.parquet")
        for camera in CAMERAS:
            (options.output / f"videos/chunk-000/{camera}/episode_{index:06}.mp4").symlink_to(
                videos[index % len(tables)]
            )
        episode_lines.append(json.dumps({"episode_index": index, "length": len(table)}) + "\n")

    info = json.loads((options.source / "meta/info.json").read_text())
    camera_feature = info["features"].pop(videos[0].parent.name)
    info["features"] |= dict.fromkeys(CAMERAS, camera_feature)
    (options.output / "meta/info.json").write_text(json.dumps(info))
    (options.output / "meta/episodes.jsonl").write_text("".join(episode_lines))


if __name__ == "__main__":
    main()
