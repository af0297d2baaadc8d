import os
import shlex
import signal
import time

import pytest

from run_files import NOISY, RunDirectoryReader, assert_same_run

ENDLESS = [*NOISY, "--trainer.max_epochs=-1"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1], ids=lambda number: number.name)
def test_signal_to_whole_job_saves_and_prints_command_that_resumes(start_process, fit, run_cli_error, number):
    process = start_process("fit", *ENDLESS, "--data.num_workers=1")
    run = RunDirectoryReader("logs/NoisyModel/version_0")
    run.wait_for_step(3, process)
    assert "still running" in run_cli_error("fit", *NOISY, "--ckpt_path", run.last)
    os.killpg(process.pid, number)
    text = process.communicate(timeout=60)[0]
    assert process.returncode == 128 + number, text
    assert "Traceback" not in text, text
    step = run.checkpoint["global_step"]
    assert (run.record["status"], run.record["step"], run.rows[-1]["step"]) == ("interrupted", step, step)

    python, program, *argv = shlex.split(text.split("To resume: ")[1].splitlines()[0])
    assert (python, program[-7:], argv[0]) == ("python", "main.py", "fit")
    limit = f"--trainer.max_steps={step + 5}"
    assert_same_run(fit(*argv[1:], limit), fit(*ENDLESS, limit))


def test_second_ctrl_c_exits_in_middle_of_step(start_process):
    process = start_process("fit", *ENDLESS, PROBE_FAULT="hang@3")
    run = RunDirectoryReader("logs/NoisyModel/version_0")
    run.wait_for_step(2, process)
    for _ in range(2):
        time.sleep(0.5)
        process.send_signal(signal.SIGINT)
    assert process.wait(timeout=60) == 130
    assert run.checkpoint["global_step"] == 0


def test_killed_run_can_be_resumed_while_its_workers_linger(start_process, fit):
    process = start_process("fit", *NOISY, "--data.num_workers=1", PROBE_FAULT="SIGKILL@7")
    run = RunDirectoryReader("logs/NoisyModel/version_0")
    assert process.wait(timeout=180) == -signal.SIGKILL
    assert_same_run(fit(*NOISY, "--ckpt_path", run.last), fit(*NOISY))
