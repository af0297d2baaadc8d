import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest
import torch

from lane_data import TINY_LANES, generate_road_frames, write_roads
from lerobot_data import write_dataset
from poetry_data import TINY_POETRY, write_poems
from rehearse.core.video_writer import VideoWriter
from run_files import PROJECT, TINY_ACT, RunDirectoryReader

PAGES = [PROJECT / "README.md", *sorted(PROJECT.glob("docs/*.md"))]


def test_following_page_adds_workload_outside_package(run_cli_ok):
    page = (PROJECT / "docs/new-workload.md").read_text()
    for name, contents in re.findall(r"^`(\S+)`:\n\n```\w+\n(.*?)```", page, re.DOTALL | re.MULTILINE):
        Path(name).write_text(contents)
    for command in re.findall(r"^rehearse (.*)", page, re.MULTILINE):
        run_cli_ok(*shlex.split(command))
    run = RunDirectoryReader("logs/Sine/version_0")
    assert (run.record["status"], run.record["step"]) == ("finished", 320)
    assert run.results["loss"] < 0.02  # predicting zero gives 0.5


@pytest.mark.model_report
def test_commands_and_python_in_docs_run(run_cli_ok, run_cli_error):
    """As written, with flags added that make training tiny."""
    write_dataset(Path("path/to/dataset"))
    write_roads("path/to/OpenLane", "OpenLane-V")
    video = VideoWriter(Path("dashcam.mp4"), 10)
    video.add(next(generate_road_frames(0, 1))[0])
    video.close()
    added_flags = {
        "configs/act.yaml": [*TINY_ACT[1:], "--data.root=path/to/dataset"],
        "configs/act_fast.yaml": [*TINY_ACT[1:], "--model.n_action_steps=5", "--data.image_size=[24,32]"],
        "configs/act_demo.yaml": ["--print_config"],  # these need simulators, and have tests of their own
        "configs/act_pusht_keypoints.yaml": ["--print_config"],
        "configs/act_pusht.yaml": ["--print_config"],
        "configs/lanes.yaml": TINY_LANES[1:],
        "configs/lanes_demo.yaml": [*TINY_LANES[1:], "--data.train_videos=4", "--data.frames=4", "--then_test=false"],
        "configs/poetry.yaml": [*TINY_POETRY[1:], f"--data.path={write_poems('poems.json')}"],
    }
    order = {"act.md": -1, "deploy.md": 1, "new-workload.md": 2}
    pages = sorted(PAGES, key=lambda page: order.get(page.name, 0))[:-1]
    text = "".join(page.read_text() for page in pages).replace("outputs/train/checkpoints/last", "logs/ACT/version_0")
    pattern = r"^(?:(?:uv run (?:--no-sync |--extra pusht )?)?python main.py|rehearse) ([^#\n]*\w)"
    commands = dict.fromkeys(re.findall(pattern, text, re.MULTILINE))
    assert len(commands) > 15
    for argv in map(shlex.split, commands):
        config = argv[2] if argv[1:2] == ["--config"] else None
        if config == "configs/act_rocm.yaml":
            assert torch.version.hip or "ROCm" in run_cli_error(*argv)
        elif argv[:2] == ["fit", "--ckpt_path"]:
            run_cli_ok(*argv, "--trainer.max_steps=3")
        elif argv[-1].endswith("pretrained_model"):
            run_cli_ok(*argv, "--data.root=path/to/dataset")
        elif "configs/ddp.yaml" in argv:
            run_cli_ok(*argv, "--print_config")
        else:
            run_cli_ok(*argv, *added_flags.get(config, []))

    assert not any("error" in path.read_text() for path in Path("logs").glob("*/*/FLOPs.yaml"))
    results = {}
    exec(re.search(r"```python\n(import numpy.*?)```", text, re.DOTALL)[1], results)  # noqa: S102
    assert len(results["actions"]) == 5
    assert len(results["poems"]) == 3
    if lerobot_python := os.environ.get("LEROBOT_PYTHON"):
        snippet = re.search(r"```python\n(import torch\nfrom lerobot.*?)```", text, re.DOTALL)[1]
        subprocess.run([lerobot_python, "-c", f"{snippet}assert actions.shape == (1, 5, 3)"], check=True)


def test_links_lead_to_files_and_flags_exist(run_cli_ok):
    links = [page.parent / link for page in PAGES for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]
    assert [link for link in links if not link.exists()] == []
    text = "".join(page.read_text() for page in PAGES)
    known = "".join(
        run_cli_ok("fit", f"--config=configs/{name}.yaml", "--help").output
        for name in ("act_demo", "boring", "lanes_demo", "poetry")
    )
    assert [flag for flag in re.findall(r"--(?:model|data|trainer|checkpoint)\.\w+", text) if flag not in known] == []
