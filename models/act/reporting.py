"""The tables, plots and HTML page of an evaluation."""

import math
from collections.abc import Callable
from itertools import batched
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rehearse.core.console import print_info
from rehearse.core.html_report import make_chart, to_data_url, write_report
from rehearse.core.images import RGBImage, render_figure
from rehearse.datamodules.lerobot.dataset import ActionChunkDataset, Batch
from rehearse.datamodules.lerobot.features import ACTION
from rehearse.datamodules.lerobot.module import LeRobotData
from rehearse.models.act.metrics import ActionErrors
from rehearse.storage.training_curves import TRAINING_CURVES_FILENAME

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_PLOTTED_JOINTS = 48
MAX_PLOTTED_CHUNKS = 64
PLOT_BATCH_SIZE = 4
IMAGE_HEADINGS = {
    "actions.png": "Predicted and recorded actions",
    "attention.png": "Attention, with a row for each camera",
    TRAINING_CURVES_FILENAME: "Training curves",
}


def report_action_errors(errors: ActionErrors, data: LeRobotData) -> dict[str, Any]:
    """Print each joint's error, and return the entries for results.json."""
    names = data.recordings.features[ACTION]["names"]
    joints = {
        name: {"mae": error, "hold_still_mae": baseline}
        for name, error, baseline in zip(names, errors.policy.tolist(), errors.baseline.tolist(), strict=True)
    }
    width = max(map(len, [*names, "joint"]))
    print_info(f"Mean absolute error, in the robot's units:\n{'joint':{width}}  {'policy':>10}  {'hold still':>10}")
    for name, joint in joints.items():
        print_info(f"{name:{width}}  {joint['mae']:10.4g}  {joint['hold_still_mae']:10.4g}")
    return {
        "held_out": data.lineage.get_held_out_status(bool(data.held_out)),
        "scored_episodes": [episode.index for episode in data.evaluated_episodes],
        "hold_still_repeats": "the current state" if errors.holds_state else "the previous action",
        "joints": joints,
    }


def plot_episode(predict: Callable[[Batch], Tensor], data: LeRobotData) -> RGBImage:
    """Plot the chunks that the policy predicts back to back along the first evaluated episode."""
    episode = data.evaluated_episodes[0]
    dataset = ActionChunkDataset([episode], data.chunk_size, stride=data.chunk_size)
    indices = range(min(len(dataset), MAX_PLOTTED_CHUNKS))
    batches = [dataset.batch(batch_indices) for batch_indices in batched(indices, PLOT_BATCH_SIZE, strict=False)]
    chunks = torch.cat([predict(batch).cpu().masked_fill(batch.is_pad[..., None], torch.nan) for batch in batches])
    start_frames = torch.cat([batch.frame for batch in batches]).numpy()
    recorded = episode.arrays[ACTION][: start_frames[-1] + data.chunk_size]
    title = f"Episode {episode.index}" if data.held_out else f"Episode {episode.index}, seen in training"
    names = data.recordings.features[ACTION]["names"]
    return render_figure(_plot_actions(recorded, chunks.numpy(), start_frames, names, data.recordings.fps, title))


def _plot_actions(
    recorded: NDArray[np.float32],
    chunks: NDArray[np.float32],
    start_frames: NDArray[np.int64],
    names: list[str],
    fps: float,
    title: str,
) -> Figure:
    """Draw one panel for each joint, with (frames, A) recorded actions and (N, T, A) predicted chunks."""
    from matplotlib.figure import Figure  # slow to import, and not needed until the first validation

    plotted_names = names[:MAX_PLOTTED_JOINTS]
    if len(plotted_names) < len(names):
        title += f" (first {len(plotted_names)} of {len(names)} joints)"
    column_count = min(4, len(plotted_names))
    row_count = math.ceil(len(plotted_names) / column_count)
    width = max(7.0, 3.4 * column_count)
    height = 1.7 * row_count + 1.0
    figure = Figure((width, height), dpi=90)
    # Fixed margins, since an automatic layout takes seconds for this many panels.
    figure.subplots_adjust(0.8 / width, 0.55 / height, 1 - 0.15 / width, 1 - 0.75 / height, wspace=0.25, hspace=0.5)

    # A NaN after each chunk keeps the line from joining it to the next.
    chunk_size = chunks.shape[1]
    chunk_seconds = (start_frames[:, None] + np.arange(chunk_size + 1)).ravel() / fps
    predicted = np.pad(chunks, ((0, 0), (0, 1), (0, 0)), constant_values=np.nan).reshape(len(chunk_seconds), -1)
    for joint, name in enumerate(plotted_names):
        axes = figure.add_subplot(row_count, column_count, joint + 1)
        lines = axes.plot(np.arange(len(recorded)) / fps, recorded[:, joint], color="0.2", linewidth=1.3)
        style = {"color": "tab:orange", "linewidth": 1.3, "marker": "o", "markersize": 3, "markevery": chunk_size + 1}
        lines += axes.plot(chunk_seconds, predicted[:, joint], **style)
        axes.set_title(name, fontsize=9, pad=3, parse_math=False)
        axes.tick_params(labelsize=8)
        axes.locator_params(nbins=4)
    figure.suptitle(title, x=0.8 / width, y=1 - 0.15 / height, ha="left", fontsize=11)
    figure.legend(lines, ["recorded", "predicted chunk"], loc="upper right", ncols=2, frameon=False)
    figure.supxlabel("seconds", y=0.1 / height, fontsize=9)
    figure.supylabel("action, in the robot's units", x=0.1 / width, fontsize=9)
    return figure


def print_findings(findings: list[dict[str, str]]) -> None:
    for finding in findings:
        print_info(f"Finding ({finding['check']}): {finding['message']}")


def write_policy_report(directory: Path, title: str, metrics: dict[str, float], results: dict[str, Any]) -> None:
    """Write report.html, which embeds the images and videos in `directory`."""
    images = {
        heading: to_data_url((directory / filename).read_bytes(), "image/png")
        for filename, heading in IMAGE_HEADINGS.items()
        if (directory / filename).exists()
    }
    videos = {path.stem: to_data_url(path.read_bytes(), "video/mp4") for path in sorted(directory.glob("*.mp4"))}
    chunk_chart = None
    if errors := results.get("mae_by_chunk_position"):
        chunk_chart = make_chart({"MAE": np.array(errors)}, f"positions 0 to {len(errors) - 1}")
    context = {"metrics": metrics, "results": results, "images": images, "videos": videos, "chunk_chart": chunk_chart}
    write_report(directory / "report.html", Path(__file__).with_name("policy_report.html"), title=title, **context)
    print_info(f"Report: {directory / 'report.html'}")
