"""Input past a limit is rejected quickly, and the project's parsers raise nothing but `UserError`."""

import json
from contextlib import suppress
from pathlib import Path

import pytest
import torch
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lerobot_data import write_dataset
from rehearse.cli.arguments import resolve_arguments
from rehearse.core.config import parse_yaml
from rehearse.datamodules.lanes import labels
from rehearse.datamodules.lerobot.selection import parse_episode_list
from rehearse.datamodules.poetry.cleaning import load_poems
from rehearse.errors import UserError
from rehearse.storage.checkpoint_config import read_checkpoint_config
from run_files import TEMPLATE

fuzz = settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
JSON_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.sampled_from(["", "many", "{0}", "{a.b}", "春，", "\0"]),
    lambda values: (
        st.lists(values, max_size=3) | st.dictionaries(st.sampled_from(["a", "dtype", "class_path"]), values)
    ),
    max_leaves=6,
)
ALIAS_BOMB = "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 10}]\n" for i in range(10))
# Runs each command in turn under the caps, so that PyTorch is imported once.
CAPPED_PROGRAM = """
import json, resource, sys
from rehearse.cli import main
resource.setrlimit(resource.RLIMIT_DATA, (6 * 2**30,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (120, 120))
for argv in json.load(open("commands.json")):
    try:
        main(argv)
    except SystemExit as request:
        assert request.code
"""


def test_oversized_input_is_rejected_under_memory_and_cpu_caps(start_process, dataset):
    configs = {"bomb": ALIAS_BOMB, "deep": "a: " + "[" * 50_000, "loop": "a: &a [*a]", "date": "exp_name: 2027-13-45"}
    for name, text in configs.items():
        Path(f"{name}.yaml").write_text(text)
    Path("deep.json").write_text("[" * 500_000)
    act = ["fit", "--config=configs/act.yaml", f"--data.root={dataset}"]
    commands = [["fit", f"--config={name}.yaml"] for name in configs]
    commands += [[*act, f"--model.{name}=1000000"] for name in ("chunk_size", "n_encoder_layers", "dim_model")]
    commands += [
        [*act, "--data.episodes=0-99999999999"],
        ["fit", "--config=configs/lanes.yaml", "--model.bottleneck=100000000"],
        ["fit", "--config=configs/poetry.yaml", "--model.layers=1000000"],
        ["fit", "--config=configs/poetry.yaml", "--data.path=deep.json"],
        ["fit", "--config=configs/poetry.yaml", f"--data.title={'春' * 100_000}"],
    ]
    Path("commands.json").write_text(json.dumps(commands))
    process = start_process(program=["-c", CAPPED_PROGRAM])
    output = process.communicate(timeout=300)[0]
    assert process.returncode == 0, output[-2000:]
    assert output.count("Error: ") == len(commands), output[-2000:]


def replace_value(document, data):
    """Return a copy of `document` in which one value, at any depth, is arbitrary."""
    if not isinstance(document, dict | list) or not document or data.draw(st.integers(0, 5)) == 5:
        return data.draw(JSON_VALUES)
    key = data.draw(st.sampled_from(list(document) if isinstance(document, dict) else range(len(document))))
    copy = document.copy()
    copy[key] = replace_value(document[key], data)
    return copy


@pytest.mark.parametrize("version", [2, 3])
def test_fuzzed_dataset_metadata(open_data, tmp_path, version):
    path = write_dataset(tmp_path / "data", version) / "meta/info.json"
    info = json.loads(path.read_text()) | {"chunks_size": 1000, "data_path": None, "video_path": None}

    @fuzz
    @given(st.data())
    def open_fuzzed(data):
        path.write_text(json.dumps(replace_value(info, data)))
        with suppress(UserError):
            assert open_data(tmp_path / "data", cache_gb=0).recordings.fps > 0

    open_fuzzed()


def test_fuzzed_checkpoint_config(fit):
    run = fit(*TEMPLATE, "--trainer.max_steps=1")
    checkpoint = run.checkpoint
    config = yaml.safe_load(checkpoint["rehearse"]["config"])

    @fuzz
    @given(st.data())
    def read_fuzzed(data):
        checkpoint["rehearse"]["config"] = yaml.safe_dump(replace_value(config, data))
        torch.save(checkpoint, "fuzzed.ckpt")
        with suppress(UserError):
            assert isinstance(read_checkpoint_config(Path("fuzzed.ckpt"), True, set())["model"]["class_path"], str)

    read_fuzzed()


@fuzz
@given(st.data())
def test_fuzzed_lane_labels_and_poems(data):
    lane = {"points": [[1, 2], [3, 4]], "uv": [[1, 2], [3, 4]], "occlusion": 0}
    tusimple = {"raw_file": "a.jpg", "h_samples": [1, 2], "lanes": [[1, 2]]}
    cases = [
        ({"annotations": {"lane": [lane]}}, lambda path: labels.read_vil100(path).lanes),
        ({"lane_lines": [lane]}, lambda path: labels.read_openlane(path).lanes),
        (tusimple, lambda path: list(labels.read_tusimple(path))),
        (
            [{"title": "春", "paragraphs": ["春眠不觉晓，处处闻啼鸟。"]}],
            lambda path: load_poems([path], "utf-8", "auto")[0],
        ),
    ]
    document, read = data.draw(st.sampled_from(cases))
    Path("file.json").write_text(json.dumps(replace_value(document, data)))
    with suppress(UserError):
        assert isinstance(read(Path("file.json")), list)


@fuzz
@given(
    st.lists(st.sampled_from(["--config", "-c", "--ckpt_path", "--trust", "--init_from", "=", "~x", "", "{", ".", "a"]))
)
def test_fuzzed_arguments(words):
    with suppress(UserError):
        assert resolve_arguments(["fit", *words]).argv


@fuzz
@given(st.text("0123456789-, []&*a:!{}\n²"))
def test_fuzzed_episode_lists_and_yaml(text):
    with suppress(UserError):
        assert min(parse_episode_list(text, "episodes") or [0]) >= 0
    with suppress(UserError):
        parse_yaml(text, "The config")
