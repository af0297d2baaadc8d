import os
import signal
import subprocess
import sys
from contextlib import suppress
from typing import NamedTuple

import pytest
import torch
from hypothesis import settings
from pytorch_lightning import Trainer

from lerobot_data import write_dataset
from rehearse.callbacks.flops import ModelReport
from rehearse.callbacks.run_record import RunRecordWriter
from rehearse.callbacks.signals import STOP_SIGNALS
from rehearse.cli import main
from rehearse.datamodules.lerobot.module import LeRobotData
from run_files import PROJECT, RunDirectoryReader

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
os.environ.update(OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1")  # tests run side by side, and never need the network
torch.set_num_threads(1)
HAS_GPU = torch.cuda.is_available()


class CliResult(NamedTuple):
    exit_code: int
    output: str

    @property
    def run(self):
        return RunDirectoryReader(self.output.split("Run directory: ")[1].splitlines()[0])


@pytest.fixture(autouse=True)
def isolated_environment(tmp_path, monkeypatch):
    """Each test has its own working directory and cache, and git cannot see the project's repository."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("GIT_DIR", str(tmp_path / "no-repository"))
    monkeypatch.setenv("PYTHONPATH", str(PROJECT / "tests" / "support"), prepend=os.pathsep)
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture(autouse=True)
def hide_gpus(request, monkeypatch):
    """Only tests marked `gpu` see one, since the others expect the CPU's exact results."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    elif not HAS_GPU:
        pytest.skip("there is no GPU")


@pytest.fixture(autouse=True)
def skip_model_report(request, monkeypatch):
    """Tracing a model to count its FLOPs takes a second in every run, so only marked tests do it."""
    if not request.node.get_closest_marker("model_report"):
        monkeypatch.setattr(ModelReport, "on_train_batch_start", lambda *_: None)


@pytest.fixture
def run_cli(capfd):
    """Runs the command line in this process."""

    def run_cli(*argv):
        handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
        capfd.readouterr()
        code = 0
        try:
            main([str(word) for word in argv])
        except SystemExit as exit_request:
            code = exit_request.code
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
        return CliResult(code, "".join(capfd.readouterr()))

    return run_cli


@pytest.fixture
def run_cli_ok(run_cli):
    def run_cli_ok(*argv):
        result = run_cli(*argv)
        assert result.exit_code == 0, result.output
        return result

    return run_cli_ok


@pytest.fixture
def fit(run_cli_ok):
    return lambda *argv: run_cli_ok("fit", *argv).run


@pytest.fixture
def run_cli_error(run_cli):
    """The one message with which a command fails."""

    def run_cli_error(*argv):
        result = run_cli(*argv)
        assert result.exit_code != 0, result.output
        assert "Traceback" not in result.output, result.output
        (message,) = (line for line in result.output.splitlines() if line.startswith("Error: "))
        return message

    return run_cli_error


@pytest.fixture
def start_process():
    """Starts the program as a process group of its own."""
    processes = []

    def start_process(*argv, program=(PROJECT / "main.py",), **environment):
        command = [sys.executable, *map(str, (*program, *argv))]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
        processes.append(subprocess.Popen(command, env=os.environ | environment, **options))
        return processes[-1]

    yield start_process
    for process in processes:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.fixture
def dataset(tmp_path):
    return write_dataset(tmp_path / "robot data")


@pytest.fixture
def open_data():
    def open_data(root, chunk_size=4, **settings):
        data = LeRobotData(root=root, **{"val_fraction": 0, "batch_size": 2} | settings)
        data.trainer = Trainer(accelerator="cpu", logger=False, enable_checkpointing=False, enable_progress_bar=False)
        data.setup("fit")
        data.use_chunk_size(chunk_size)
        return data

    return open_data


@pytest.fixture
def shared_data():
    directory = PROJECT.parent / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("the real samples in ../shared/data are absent")
    return directory


@pytest.fixture
def real_recordings(shared_data):
    return shared_data / "lerobot"


@pytest.fixture
def fit_until_sigterm(run_cli, monkeypatch):
    """Trains any workload until a signal stops it after the given step."""

    def fit_until_sigterm(step, *argv):
        def signal_after(callback, trainer, *_):
            if trainer.global_step == step:
                signal.raise_signal(signal.SIGTERM)

        with monkeypatch.context() as patch:
            patch.setattr(RunRecordWriter, "on_train_batch_end", signal_after)
            result = run_cli("fit", *argv)
        assert result.exit_code == 143, result.output
        assert result.run.checkpoint["global_step"] == step, result.output
        return result.run

    return fit_until_sigterm
