"""Two real processes on gloo."""

import json
import socket
from pathlib import Path

import psutil
import pytest
import torch

from run_files import NOISY, PROJECT, TEMPLATE, TINY_ACT, TWO_PROCESSES, RunDirectoryReader, assert_same_run


def wait_for_exit(process, code=0):
    text = process.communicate(timeout=300)[0]
    # After a good run, torchrun's agents can race at their exit barrier, and log a traceback of their own.
    own = [line for line in text.splitlines() if "distributed/elastic/agent" not in line]
    assert process.returncode == code, text
    assert not any("Traceback" in line for line in own), text
    return text


def test_two_nodes_under_torchrun_make_one_run_with_update_of_double_batch(start_process, fit, monkeypatch):
    flags = [*TEMPLATE, "--data.size=13", "--trainer.max_epochs=2", "--trainer.log_every_n_steps=1"]
    single = fit(*flags, "--data.batch_size=4", "--trainer.default_root_dir=single")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    argv = ["fit", *flags, *TWO_PROCESSES, "--trainer.devices=1", "--trainer.num_nodes=2"]
    nodes = [start_process(*argv, program=[*torchrun, f"--node-rank={rank}", PROJECT / "main.py"]) for rank in (0, 1)]
    text = "".join(wait_for_exit(node) for node in nodes)

    (run,) = map(RunDirectoryReader, Path("logs/BoringModel").iterdir())
    assert text.count("Run directory") == 1
    assert (run.path / "git.out").read_text().count("# Started") == 1
    torch.testing.assert_close(run.checkpoint["state_dict"], single.checkpoint["state_dict"])
    assert [row["loss"] for row in run.rows] == pytest.approx([row["loss"] for row in single.rows], rel=1e-5)
    assert dict(run.events("val/loss")) == pytest.approx(dict(single.events("val/loss")), rel=1e-5)  # 6 + 7 samples


def test_act_shares_one_cache_and_scores_each_frame_once(start_process, fit, run_cli_ok, dataset):
    flags = [*TINY_ACT, "--data.root", dataset, "--model.use_vae=false", "--model.dropout=0", "--data.val_episodes=[1]"]
    flags += ["--trainer.max_steps=3", "--trainer.log_every_n_steps=1"]
    wait_for_exit(start_process("fit", *flags, *TWO_PROCESSES))
    assert len(list(Path("cache").rglob("*.frames"))) == 3
    run = RunDirectoryReader("logs/ACT/version_0")
    single = fit(*flags, "--data.batch_size=8")
    for column in ("loss", "grad_norm"):
        assert [row[column] for row in run.rows] == pytest.approx([row[column] for row in single.rows], rel=1e-3)
    run_cli_ok("test", "--ckpt_path", run.last)
    for name in ("mae", "hold_still_mae"):
        assert run.events(f"val/{name}") == [(3, pytest.approx(run.results[name], rel=1e-5))]


def test_signal_to_one_process_stops_both_and_resume_is_exact(start_process):
    flags = [*NOISY, *TWO_PROCESSES, "--trainer.precision=16-mixed"]
    uninterrupted = start_process("fit", *flags, "--trainer.default_root_dir=uninterrupted")
    text = wait_for_exit(start_process("fit", *flags, PROBE_FAULT="SIGTERM@3", PROBE_RANK="1"), 143)
    run = RunDirectoryReader("logs/NoisyModel/version_0")
    assert text.count("To resume") == 1
    assert (run.record["status"], run.record["step"]) == ("interrupted", 3)
    first, second = (state["cpu"] for state in run.checkpoint["rehearse"]["resume"]["random"])
    assert not torch.equal(first, second)
    wait_for_exit(
        start_process(
            "fit", "--ckpt_path", run.last, "--trust=fault_injection.NoisyModel", "--trust=fault_injection.NoisyData"
        )
    )
    wait_for_exit(uninterrupted)
    assert_same_run(run, RunDirectoryReader("uninterrupted/NoisyModel/version_0"))


@pytest.mark.parametrize("victim", [0, 1])
def test_death_of_one_process_ends_other(start_process, victim):
    process = start_process("fit", *NOISY, *TWO_PROCESSES, "--trainer.max_epochs=-1")
    run = RunDirectoryReader("logs/NoisyModel/version_0")
    run.wait_for_step(2, process)
    ranks = [psutil.Process(process.pid), *psutil.Process(process.pid).children()]
    assert len(ranks) == 2
    ranks[victim].kill()
    text = process.communicate(timeout=60)[0]  # the pipe closes only when both have gone
    assert process.returncode != 0, text
    assert "Traceback" not in text, text
    assert run.checkpoint["global_step"] <= len(run.rows)
    assert not any(rank.is_running() and rank.status() != psutil.STATUS_ZOMBIE for rank in ranks)


def test_ddp_reads_no_device_value_between_logged_steps(start_process):
    probe = json.dumps({"class_path": "fault_injection.RecordValueReads", "init_args": {"first": 3, "last": 7}})
    flags = [*TEMPLATE, "--data.size=200", "--trainer.max_steps=9", "--trainer.gradient_clip_val=1"]
    wait_for_exit(start_process("fit", *flags, *TWO_PROCESSES, f"--trainer.callbacks+={probe}"))
    # The first reads a CPU tensor on its own gloo group. The second reads only if the gradient is on the CPU.
    expected = {"HostChannel.all_reduce_max", "GradientGuard.on_before_optimizer_step"}
    assert set(Path("reads.txt").read_text().split()) == expected
