"""Videos of evaluated episodes."""

from contextlib import closing
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from rehearse.core.video_writer import VideoWriter
from rehearse.simulation.interface import VIDEO_FPS, EpisodeResult, Simulator

GIF_COLOR_COUNT = 48


def write_rollout_video(simulator: Simulator, results: list[EpisodeResult], path: Path) -> bool:
    """Write the captioned episodes in sequence as the MP4 `path` and a GIF beside it. Return whether any rendered."""
    images = []
    for result in results:
        caption = f"seed {result.seed}: {simulator.describe_stage(result)}"
        for frame in simulator.render_frames(result):
            image = Image.fromarray(frame)
            position = (6, image.height - 20)
            ImageDraw.Draw(image).text(position, caption, "white", font_size=13, stroke_width=1, stroke_fill="black")
            images.append(image)
    if not images:
        return False

    with closing(VideoWriter(path, VIDEO_FPS)) as video:
        for image in images:
            video.add(np.asarray(image))
    palette = images[0].quantize(GIF_COLOR_COUNT, Image.Quantize.MAXCOVERAGE)
    first, *rest = (image.quantize(palette=palette, dither=Image.Dither.NONE) for image in images)
    first.save(path.with_suffix(".gif"), save_all=True, append_images=rest, duration=1000 // VIDEO_FPS, loop=0)
    return True
