import json
from pathlib import Path

import av
import numpy as np
import pytest

import lane_reference
import rehearse
from lane_data import TINY_LANES, generate_road_frames, set_lane_length_bias, write_file, write_roads
from rehearse.core.video_writer import VideoWriter
from rehearse.datamodules.lanes.labels import read_lines, read_openlane
from rehearse.datamodules.lanes.layouts import open_dataset
from run_files import TWO_PROCESSES, RunDirectoryReader, assert_same_run

LEARNING = [
    "--model.lr=3e-3",
    "--model.width=96",
    "--model.rows=36",
    "--model.priors=48",
    "--model.channels=16",
    "--data.augment=false",
    "--model.dropout=0",
]


def test_model_learns_video_and_writes_predictions_that_it_scored(fit, run_cli_ok):
    ground_truth = write_roads("roads", "VIL-100", [("train", 4)])["train"]
    run = fit(
        *TINY_LANES,
        *LEARNING,
        "--data.root=roads",
        "--trainer.max_steps=120",
        "--trainer.max_epochs=-1",
        "--trainer.check_val_every_n_epoch=60",
    )
    assert "trained on" in run_cli_ok("test", "--ckpt_path", run.last).output
    results = run.results
    assert results["f1_50"] > 0.7
    assert results["held_out"] is False
    assert results["protocol"].startswith("C")
    assert 0.05 < results["temporal_share"] < 0.95
    files = [next(run.path.glob(f"epoch*/*/predictions/VIL-100/video0/{index}.lines.txt")) for index in range(8, 12)]
    expected = lane_reference.scores(
        [(read_lines(f).lanes, t) for f, t in zip(files, ground_truth, strict=True)], (640, 368), "C"
    )
    assert {name: results[name] for name in expected} == pytest.approx(expected)
    assert run.events("val/lanes")
    assert run.events("val/difficulty")
    assert run.events("train/temporal_share")


def test_mixed_datasets_repeat_and_are_each_scored_in_their_own_way(fit, run_cli_ok):
    names = ["OpenLane-V", "OpenLane", "CULane", "TuSimple"]
    for name in names:
        write_roads(name, name)
    mixture = json.dumps([{"root": name, "repeat": 3 if name == "CULane" else 1} for name in names])
    run = fit(*TINY_LANES, f"--data.datasets={mixture}", "--data.batch_size=2", "--data.val_fraction=0")
    assert run.record["data"]["training_samples"] == 4 + 4 + 3 * 4 + 4
    run_cli_ok("test", "--ckpt_path", set_lane_length_bias(run).last)
    scored = list(run.results["datasets"].values())
    assert [(d["protocol"][0], "missing_rate" in d, "accuracy" in d) for d in scored] == [
        *(("R", True, False), ("C", True, False), ("C", False, False), ("C", False, True))
    ]
    (directory,) = run.path.glob("epoch*/*/predictions")
    assert read_openlane(directory / "2-OpenLane/validation/video2/8.json").lanes
    assert len((directory / "4-TuSimple/predictions.json").read_text().splitlines()) == 5


def test_resume_is_exact_and_lr_ends_at_zero(fit, fit_until_sigterm, run_cli_error):
    write_roads("roads", "VIL-100")
    flags = [
        *TINY_LANES,
        "--data.root=roads",
        "--trainer.max_steps=-1",
        "--trainer.max_epochs=2",
        "--data.batch_size=2",
    ]
    uninterrupted = fit(*flags)
    run = fit_until_sigterm(1, *flags)
    write_file(Path("roads/data/train.txt"), (listed := Path("roads/data/train.txt").read_text()).split("\n", 1)[1])
    assert "training frames was 8 and is now 7" in run_cli_error("fit", "--ckpt_path", run.last)
    write_file(Path("roads/data/train.txt"), listed)
    assert_same_run(fit("--ckpt_path", run.last, "--data.num_workers=1"), uninterrupted)
    assert run.record["step"] == 4
    assert run.checkpoint["optimizer_states"][0]["param_groups"][0]["lr"] == 0


def test_two_processes_train_and_score_as_one(start_process, run_cli_ok):
    write_roads("roads", "VIL-100")
    flags = [*TINY_LANES, "--data.root=roads", "--trainer.limit_val_batches=0"]
    training = start_process("fit", *flags, *TWO_PROCESSES)
    assert training.wait(200) == 0, training.communicate()[0]
    run = set_lane_length_bias(RunDirectoryReader("logs/PHNet/version_0"))
    testing = start_process("test", "--ckpt_path", run.last, "--data.test_batch_size=1", *TWO_PROCESSES)
    assert testing.wait(200) == 0, testing.communicate()[0]
    shared = run.results
    run_cli_ok("test", "--ckpt_path", run.last, "--data.test_batch_size=1")
    assert shared["miou"] > 0
    assert shared["datasets"]["VIL-100"] == pytest.approx(run.results["datasets"]["VIL-100"])


def test_predict_streams_directory_or_video_as_python_does(fit, run_cli_ok, run_cli_error):
    write_roads("roads", "VIL-100")
    run = set_lane_length_bias(fit(*TINY_LANES, "--data.root=roads"))
    Path("roads").rename("gone")
    images = [image[:367, :639] for image, _ in generate_road_frames(9, 11)]
    video = VideoWriter(Path("行车 1.mp4"), 25)
    for index, image in enumerate(images):
        write_file(Path(f"frames/{index}.PNG"), image)
        video.add(image)
    video.close()
    detector = rehearse.load(run.last, bf16=False)
    for number, source in enumerate(["frames", "行车 1.mp4"]):
        run_cli_ok("predict", "--ckpt_path", run.last, "--data.source", source, "--data.test_batch_size=1")
        directory = run.path / f"epoch0/version_{number}"
        with av.open(directory / "overlay.mp4") as container:
            assert [(frame.width, frame.height) for frame in container.decode(video=0)] == [(640, 368)] * 11
    records = [json.loads(line) for line in (run.path / "epoch0/version_0/lanes.jsonl").read_text().splitlines()]
    for record, image in zip(records, images, strict=True):
        lanes = detector.detect(image).lanes
        assert lanes
        assert np.vstack([lane["points"] for lane in record["lanes"]]) == pytest.approx(np.vstack(lanes), abs=0.05)
    assert "config.yaml is not a video" in run_cli_error(
        "predict", "--ckpt_path", run.last, "--data.source", run.path / "config.yaml"
    )
    assert "--data.source" in run_cli_error("predict", "--ckpt_path", run.last)


def test_demo_generates_dataset_and_tests_on_other_videos(run_cli_ok):
    small = ["--data.train_videos=4", "--data.test_videos=1", "--data.frames=8", "--data.root=roads"]
    run = run_cli_ok(
        "fit", "--config=configs/lanes_demo.yaml", *small, "--model.pretrained_backbone=null", "--trainer.max_steps=1"
    ).run
    dataset = open_dataset(Path("roads"))
    videos = dataset.list_videos("train") + dataset.list_videos("test")
    assert len({dataset.get_image_path(video.frames[0]).read_bytes() for video in videos}) == 5
    assert run.results["held_out"]
    assert run.results["datasets"]["VIL-100"]["frames"] == 8
