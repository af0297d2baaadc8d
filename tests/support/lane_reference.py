"""The lane scores, computed the plain way: each lane is drawn segment by segment on a whole canvas."""

from itertools import pairwise

import cv2
import numpy as np
from scipy.interpolate import CubicSpline, splev, splprep
from scipy.optimize import linear_sum_assignment


def curve(lane, protocol):
    lane = np.array([point for index, point in enumerate(lane) if index == 0 or (point != lane[index - 1]).any()])
    if protocol == "R":
        spline = splprep(lane.T, s=0, k=min(3, len(lane) - 1))[0]
        return np.transpose(splev(np.linspace(0, 1, 5 * (len(lane) - 1) + 1), spline)).astype(int)
    if len(lane) > 2:
        knots = np.r_[0, np.linalg.norm(np.diff(lane, axis=0), axis=1).cumsum()]
        indices = np.concatenate([np.linspace(a, b, 50, endpoint=False) for a, b in pairwise(knots)])
        lane = np.vstack([CubicSpline(knots, lane, bc_type="natural")(indices), lane[-1:]])
    return np.rint(lane).astype(int)


def make_image(lane, canvas, protocol):
    pixels = np.zeros(canvas[::-1], np.uint8)
    for start, end in pairwise(curve(lane, protocol).tolist()):
        cv2.line(pixels, start, end, 1, 30)
    return pixels


def ious(first, second, canvas, protocol):
    first, second = ([make_image(lane, canvas, protocol) for lane in lanes] for lanes in (first, second))
    values = [(a & b).sum() / max(1, (a | b).sum()) for a in first for b in second]
    return np.reshape(values, (len(first), len(second)))


def matched(first, second, canvas, protocol):
    table = ious(first, second, canvas, protocol)
    return {row: (column, table[row, column]) for row, column in zip(*linear_sum_assignment(-table), strict=True)}


def scores(video, canvas, protocol):
    """For one video of (predicted, labels) frames."""
    frames = [matched(labels, predicted, canvas, protocol) for predicted, labels in video]
    by_rvld = frames if protocol == "R" else [matched(labels, predicted, canvas, "R") for predicted, labels in video]
    compute_iou_matrix = [[iou for _, iou in frame.values()] for frame in frames]
    lanes = sum(len(predicted) + len(labels) for predicted, labels in video)
    result = {
        f"f1_{t}": 2 * sum(iou > t / 100 for frame in compute_iou_matrix for iou in frame) / lanes for t in (50, 80)
    }
    if protocol == "R":
        result["miou"] = sum(map(sum, compute_iou_matrix)) / sum(len(predicted) for predicted, _ in video)
    else:
        each = [
            sum(o) / len(p) if p else float(not labels)
            for o, (p, labels) in zip(compute_iou_matrix, video, strict=True)
        ]
        result["miou"] = np.mean(each)
    detections = [
        sum(by_rvld[frame].get(label, (0, 0))[1] > 0.5 for frame, label in ((now - 1, before), (now, after)))
        for now in range(1, len(video))
        for before, (after, iou) in matched(video[now - 1][1], video[now][1], canvas, "R").items()
        if iou > 0.5
    ]
    return result | {
        "flickering_rate": np.mean(np.equal(detections, 1)),
        "missing_rate": np.mean(np.equal(detections, 0)),
    }
