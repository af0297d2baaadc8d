from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

import rehearse
from lane_data import TINY_LANES, generate_road_frames, set_lane_length_bias, write_roads
from rehearse.datamodules.lanes.transforms import CropResize
from rehearse.errors import UserError
from rehearse.models.act.lerobot_policy import predict_with_lerobot
from run_files import TEMPLATE, TINY_ACT


@pytest.fixture
def export(run_cli_ok):
    def export(run, format="onnx"):
        text = run_cli_ok("export", "--ckpt_path", run.last, "--format", format, "--output", f"out {format}").output
        assert "Checked on real input" in text
        assert not list(run.path.glob("epoch*"))
        return onnxruntime.InferenceSession("out onnx/model.onnx") if format == "onnx" else Path(f"out {format}")

    return export


def test_template_takes_any_batch_and_length(fit, export, run_cli_error):
    run = fit(*TEMPLATE, "--trainer.max_steps=2")
    signal = torch.randn(3, 8, 21)
    (output,) = export(run).run(None, {"input": signal.numpy()})
    torch.testing.assert_close(torch.from_numpy(output), rehearse.load(run.path)(signal))
    assert "in use" in run_cli_error("export", "--ckpt_path", run.last, "--format=onnx", "--output=out onnx")
    assert "for ACT" in run_cli_error("export", "--ckpt_path", run.last, "--format=lerobot", "--output=other")
    assert "--format" in run_cli_error("export", "--ckpt_path", run.last, "--format=tflite", "--output=other")


def test_export_that_differs_is_not_kept(fit, run_cli_error, monkeypatch):
    run = fit(*TEMPLATE, "--trainer.max_steps=2")
    exact = onnxruntime.InferenceSession.run
    monkeypatch.setattr(onnxruntime.InferenceSession, "run", lambda *argv: [1.01 * exact(*argv)[0]])
    assert "differ" in run_cli_error("export", "--ckpt_path", run.last, "--format=onnx", "--output=models/out")
    assert not [path for path in Path("models").iterdir() if path.is_dir()]


def test_act_gives_one_answer_in_onnx_lerobot_and_python(fit, export, dataset):
    run = fit(*TINY_ACT, "--data.root", dataset)
    actor = rehearse.load(run.last, bf16=False)
    random = np.random.default_rng(0)
    observation = {
        name: random.integers(256, size=shape, dtype=np.uint8) if len(shape) == 3 else random.random(shape, np.float32)
        for name, shape in actor.inputs.items()
    }
    batch = {name: value[None] for name, value in observation.items()}
    actions = actor.act(observation)
    assert export(run).run(None, batch)[0][0] == pytest.approx(actions, abs=1e-3)
    stock = predict_with_lerobot(
        export(run, "lerobot"), {name: torch.from_numpy(value) for name, value in batch.items()}
    )
    assert stock[0].numpy() == pytest.approx(actions, abs=1e-3)
    assert (
        np.abs(rehearse.load("out lerobot", bf16=True).act(observation) - actions).max() < 0.05 * np.abs(actions).max()
    )
    for wrong, named in (({}, "lacks"), ({name: x / 255 for name, x in observation.items()}, "uint8")):
        with pytest.raises(UserError, match=named):
            actor.act(wrong)


@pytest.mark.parametrize(
    ("flags", "memory_width"), [([], 16), (["--model.refine_rows=true", "--model.remember_lanes=true"], 16 + 6 + 12)]
)
def test_lanes_stream_through_onnx_as_through_python(fit, export, flags, memory_width):
    write_roads("roads", "VIL-100")
    run = set_lane_length_bias(fit(*TINY_LANES, *flags, "--data.root=roads", "--model.lr=0.002", "--model.threshold=0"))
    session = export(run)
    detector = rehearse.load(run.last, bf16=False)
    memory = np.zeros((3, 1, 25, memory_width), np.float32)
    valid = np.zeros((3, 1, 25), bool)
    for image, _ in generate_road_frames(5, 7):
        view = CropResize(640, 368, detector.crop, detector.predictor.network.grid)
        xs, _, memory, valid = session.run(
            None, {"image": view.apply(image)[None], "memory": memory, "memory_valid": valid}
        )
        lanes = [row[row >= 0] * 63 * 10 for row in xs[0] if (row >= 0).sum() > 2]
        assert np.concatenate(lanes) == pytest.approx(np.vstack(detector.detect(image).lanes)[:, 0], abs=0.1)
    assert valid[..., 4::5].all()
