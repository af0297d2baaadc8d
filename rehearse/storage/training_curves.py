"""A plot of a run's training and validation metrics."""

import math
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from rehearse.storage.metrics_csv import TRAINING_METRICS_FILENAME, VALIDATION_METRICS_FILENAME, MetricsCSV

UNPLOTTED_COLUMNS = ("step", "elapsed_seconds", "steps_per_second", "max_gpu_memory_gb")
TRAINING_CURVES_FILENAME = "training_curves.png"
MAX_COLUMN_COUNT = 4


def plot_training_curves(run_directory: Path, output_path: Path) -> None:
    """Draw one panel for each logged metric."""
    from matplotlib.figure import Figure  # slow to import

    curves = _read_curves(run_directory)
    if not curves:
        return
    column_count = min(MAX_COLUMN_COUNT, len(curves))
    row_count = math.ceil(len(curves) / column_count)
    figure = Figure((3.4 * column_count, 2.7 * row_count), dpi=90, layout="constrained")
    for index, (name, points) in enumerate(curves.items(), 1):
        steps, values = zip(*points, strict=True)
        axes = figure.add_subplot(row_count, column_count, index, xlabel="step")
        axes.set_title(name, parse_math=False)
        axes.plot(steps, values, marker="o" if len(steps) < 30 else None, markersize=4, linewidth=1.2)
        if min(values) > 0 and max(values) > 20 * min(values) and name != "learning_rate":
            axes.set_yscale("log")
        axes.grid(alpha=0.3)
    figure.savefig(output_path)


def _read_curves(run_directory: Path) -> dict[str, list[tuple[int, float]]]:
    curves = defaultdict(list)
    for filename in (TRAINING_METRICS_FILENAME, VALIDATION_METRICS_FILENAME):
        for row in MetricsCSV(run_directory / filename).read():
            for name, cell in row.items():
                if name not in UNPLOTTED_COLUMNS:
                    with suppress(ValueError):  # an empty cell: the metric was not logged at this step
                        point = (int(row["step"]), float(cell))
                        curves[name].append(point)
    return curves
