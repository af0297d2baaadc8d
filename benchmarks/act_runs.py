"""Training runs and rollouts, shared by the benchmarks that measure a policy's quality."""

import contextlib
import io
import subprocess
import sys
import time

import psutil

import rehearse
from rehearse.models.act.rollout_config import FIRST_VALIDATION_SEED
from rehearse.models.act.rollouts import RolloutEvaluator
from rehearse.simulation.interface import SimulationConfig
from rehearse.simulation.pusht import PUSHT_FPS, PushTSimulator

PUSHT_IMAGE_SIDE = 96


def build_fit_command(config, output_directory, flags):
    command = [sys.executable, "-m", "rehearse", "fit", f"--config=configs/{config}.yaml", "--exp_name=notag"]
    return [*command, f"--trainer.default_root_dir={output_directory}", "--then_test=false", *flags]


def run_training(command, log_path, timeout_seconds=None):
    """Run `command` until it ends or times out. Return its start time, to compare with files' modification times."""
    start_time = time.time()
    with log_path.open("w") as log:
        process = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT)
    try:
        if process.wait(timeout_seconds):
            sys.exit(log_path.read_text())
    except psutil.TimeoutExpired:
        for member in (*process.children(recursive=True), process):
            member.kill()
        process.wait()
    return start_time


def measure_pusht_success(path, episode_count, first_seed=FIRST_VALIDATION_SEED):
    """Return the success rate, its interval and the mean reward of a run, a checkpoint or a LeRobot policy."""
    with contextlib.redirect_stdout(io.StringIO()):
        actor = rehearse.load(path)
        config = SimulationConfig("pusht", PUSHT_FPS, PUSHT_IMAGE_SIDE, PUSHT_IMAGE_SIDE, False)
        evaluator = RolloutEvaluator(PushTSimulator(config, bool(actor.reductions)), actor.n_action_steps)
        evaluator.evaluate(actor.act_on_batch, range(first_seed, first_seed + episode_count))
    return evaluator.summarize()
