"""Self-contained HTML reports. Templates escape every value, so users' text stays text."""

import base64
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rehearse.core.files import write_text_atomically

CHART_WIDTH = 600
CHART_HEIGHT = 120
MAX_CHART_POINTS = 200


class Chart(NamedTuple):
    """Lines on a shared scale, for the `line_chart` macro of base.html.

    Attributes:
        lines: The SVG points of each labeled line.
        highlights: The (x, width) of each marked interval.
    """

    lines: dict[str, str]
    highlights: list[tuple[float, float]]
    low: float
    high: float
    caption: str


def make_chart(series: Mapping[str, NDArray[Any]], caption: str, intervals: list[range] | None = None) -> Chart:
    """Scale equally long series to the chart. Downsampling keeps each bucket's extremes, so a spike stays visible."""
    values = np.nan_to_num(np.stack(list(series.values())).astype(float), posinf=0, neginf=0)
    low = float(values.min())
    high = float(values.max())
    length = values.shape[1]
    x_scale = CHART_WIDTH / max(1, length - 1)
    buckets = np.array_split(np.arange(length), min(length, MAX_CHART_POINTS // 2))
    lines = {}
    for label, line in zip(series, values, strict=True):
        indices = np.unique([bucket[[line[bucket].argmin(), line[bucket].argmax()]] for bucket in buckets])
        ys = CHART_HEIGHT * (0.95 - 0.9 * (line[indices] - low) / (high - low or 1))
        lines[label] = " ".join(f"{x:.0f},{y:.0f}" for x, y in zip(indices * x_scale, ys, strict=True))
    highlights = [(interval.start * x_scale - 2, len(interval) * x_scale + 4) for interval in intervals or []]
    return Chart(lines, highlights, low, high, caption)


def to_data_url(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def write_report(path: Path, template: Path, **context: Any) -> None:
    """Render `template`, which may extend base.html."""
    import jinja2

    loader = jinja2.FileSystemLoader([template.parent, Path(__file__).parent])
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    write_text_atomically(path, environment.get_template(template.name).render(context))
