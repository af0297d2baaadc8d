"""A few frames of generated road in each dataset's layout."""

import json
import pickle
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from rehearse.datamodules.lanes.road_renderer import Road

ROWS = list(range(200, 368, 10))
TINY_LANES = [
    "--config=configs/lanes.yaml",
    "--model.pretrained_backbone=null",
    "--model.height=64",
    "--model.width=64",
    "--model.rows=12",
    "--model.samples=4",
    "--model.priors=16",
    "--model.channels=8",
    "--model.bottleneck=8",
    "--model.router_blocks=1",
    "--model.backbone_stages=3",
    "--data.clip_length=2",
    "--data.clip_spacing=2",
    "--trainer.precision=32-true",
    "--trainer.max_steps=2",
]


def set_lane_length_bias(run):
    """An untrained network's lanes have no length. This gives them some, in last.ckpt."""
    checkpoint = run.checkpoint
    for head in ("spatial", "temporal"):
        checkpoint["state_dict"][f"network.{head}_head.outputs.1.bias"][3] = 0.8
    torch.save(checkpoint, run.last)
    return run


def write_file(path, contents, mode="wb"):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(contents, np.ndarray):
        return Image.fromarray(contents).save(path)
    with path.open(mode) as file:
        file.write(contents.encode() if isinstance(contents, str) else contents)


def lines(lanes):
    return "".join(" ".join(map(str, lane.ravel())) + " \n" for lane in lanes)


def generate_road_frames(seed, count):
    """Each frame's image, and its lanes at TuSimple's kind of rows."""
    for image, markings in Road([7, seed]).render_frames(count):
        lanes = [np.c_[np.interp(ROWS, *m.points[::-1].T[::-1], -2, -2).round(), ROWS][::-1] for m in markings]
        yield image, [lane[lane[:, 0] >= 0] for lane in lanes if (lane[:, 0] >= 0).sum() > 2]


def write_roads(root, layout, videos=(("train", 4), ("train", 4), ("test", 3), ("test", 2))):
    """Returns the lanes of each split's frames, in order."""
    root = Path(root)
    ground_truth = {"train": [], "test": []}
    listed = {}
    for number, (split, count) in enumerate(videos):
        directory = {"train": "training", "test": "validation"}[split]
        for index, (image, lanes) in enumerate(generate_road_frames(number, count)):
            name = f"video{number}/{index + 8}"  # 9 must sort before 10
            ground_truth[split].append(lanes)
            if layout.startswith("OpenLane"):
                write_file(root / f"images/{directory}/{name}.jpg", image)
            if layout == "OpenLane":
                label = {"lane_lines": [{"uv": lane[::-1].T.tolist()} for lane in lanes] + [{"uv": [[], []]}]}
                write_file(root / f"lane3d_1000/{directory}/{name}.json", json.dumps(label))
            elif layout == "OpenLane-V":
                label = {"lanes": [*(lane.astype(np.float32) for lane in lanes), np.zeros((0, 2))]}
                write_file(
                    root / f"OpenLane-V/label/{directory}/{name}.pickle", pickle.dumps(label, protocol=2 + index)
                )
                listed.setdefault(directory, {}).setdefault(number, []).append(name)
                write_file(root / f"OpenLane-V/list/datalist_video_{directory}.pickle", pickle.dumps(listed[directory]))
            elif layout == "VIL-100":
                write_file(root / f"JPEGImages/{name}.jpg", image)
                label = {"info": {"width": 1}, "annotations": {"lane": [{"points": lane.tolist()} for lane in lanes]}}
                write_file(root / f"Json/{name}.jpg.json", json.dumps(label))
                write_file(root / f"data/{split}.txt", f"/JPEGImages/{name}.jpg \r\n\r\n", "ab")
            elif layout == "CULane":
                write_file(root / f"driver_1_30frame/{name}.jpg", image)
                write_file(root / f"driver_1_30frame/{name}.lines.txt", lines(lanes))
                write_file(root / f"list/{split}.txt", f"/driver_1_30frame/{name}.jpg\n", "ab")
            else:
                write_file(root / f"clips/{name}/20.jpg", image)
                xs = [[dict(lane[:, ::-1].tolist()).get(row, -2) for row in ROWS] for lane in lanes] + [
                    [-2] * len(ROWS)
                ]
                record = json.dumps({"raw_file": f"clips/{name}/20.jpg", "h_samples": ROWS, "lanes": xs}) + "\n"
                write_file(root / ("label_data_0601.json" if split == "train" else "test_label.json"), record, "ab")
    return ground_truth
