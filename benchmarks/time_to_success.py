"""PushT success against wall-clock time, for `act_pusht_keypoints.yaml` and for `lerobot-train`.

The peer runs at its defaults, and tuned: with the same network, batch size and AdamW settings, a cosine schedule that
fills its time, and its EMA. Each clock runs from the start of the command to the writing of a checkpoint. All
checkpoints are evaluated afterwards, on the same seeds.

    python benchmarks/time_to_success.py --root PUSHT_KEYPOINTS --output DIRECTORY [--minutes 30]
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import yaml
from matplotlib.figure import Figure

from act_runs import build_fit_command, measure_pusht_success, run_training
from act_step import PEER, measure_run, read_peer_times
from rehearse.core.devices import has_native_bf16

CONFIG = "act_pusht_keypoints"
FIRST_TEST_SEED = 1000
PEER_CHECKPOINT_COUNT = 3
CALIBRATION_LOG_COUNT = 6
NETWORK_ARGUMENTS = (
    "chunk_size",
    "n_action_steps",
    "use_vae",
    "dropout",
    "pre_norm",
    "dim_model",
    "n_heads",
    "dim_feedforward",
    "n_encoder_layers",
)


def build_tuned_peer_flags():
    config = yaml.safe_load(Path(f"configs/{CONFIG}.yaml").read_text())
    model = config["model"]["init_args"]
    return [
        *(f"--policy.{name}={json.dumps(model[name])}" for name in NETWORK_ARGUMENTS),
        f"--batch_size={config['data']['init_args']['batch_size']}",
        "--use_policy_training_preset=false",
        "--optimizer.type=adamw",
        "--optimizer.fused=true",
        f"--optimizer.lr={model['lr']}",
        f"--optimizer.weight_decay={model['weight_decay']}",
        f"--optimizer.grad_clip_norm={config['trainer']['gradient_clip_val']}",
        "--scheduler.type=cosine_annealing_with_warmup",
        f"--scheduler.num_warmup_steps={model['warmup_steps']}",
        "--ema.type=warmup",
        f"--accelerator.mixed_precision={'bf16' if has_native_bf16('cpu') else 'no'}",
        "--num_workers=0",  # without images, a worker costs more than it saves
    ]


def train_peer(root, flags, output_directory, seconds, log_interval):
    """Return the (seconds, path) of each checkpoint. A short run first finds the step count that fills `seconds`."""
    command = [sys.executable, "-c", PEER, "--policy.type=act", "--policy.device=cpu", "--policy.push_to_hub=false"]
    command += ["--dataset.repo_id=local/data", f"--dataset.root={root}", "--trackio.enable=false"]
    command += ["--dataloader_multiprocessing_context=fork", f"--log_freq={log_interval}", *flags]
    with tempfile.TemporaryDirectory() as directory:
        calibration = measure_run(command, Path(directory), read_peer_times, CALIBRATION_LOG_COUNT)
    save_interval = round((seconds - calibration.startup_seconds) / calibration.step_seconds / PEER_CHECKPOINT_COUNT)
    command += [f"--steps={save_interval * PEER_CHECKPOINT_COUNT}", f"--save_freq={save_interval}"]
    start_time = run_training([*command, f"--output_dir={output_directory}"], output_directory.with_suffix(".log"))
    # The averaged weights sort last, where there are any.
    paths = [max(step.glob("pretrained_model*")) for step in sorted(output_directory.glob("checkpoints/[0-9]*"))]
    return [((path / "model.safetensors").stat().st_mtime - start_time, path) for path in paths]


def train_rehearse(root, seed, output_directory):
    command = build_fit_command(
        CONFIG,
        output_directory,
        [f"--data.root={root}", f"--seed_everything={seed}", "--checkpoint.keep_every_n_steps=500"],
    )
    start_time = run_training(command, output_directory.with_suffix(".log"))
    checkpoints = sorted((path.stat().st_mtime - start_time, path) for path in output_directory.rglob("step=*.ckpt"))
    return checkpoints[:4] + checkpoints[7::4]  # success rises fastest at first


def plot_curves(curves, path):
    figure = Figure((6.4, 3.6), dpi=110, layout="constrained")
    axes = figure.add_subplot(xlabel="minutes from the start of the command", ylabel="success (%)", ylim=(-3, 100))
    for name, points in curves.items():
        minutes = [point["seconds"] / 60 for point in points]
        axes.plot(minutes, [100 * point["success_rate"] for point in points], "o-", markersize=4, label=name)
        axes.fill_between(minutes, *([100 * p["success_rate_interval"][i] for p in points] for i in (0, 1)), alpha=0.15)
    axes.set_xlim(left=0)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path)


def print_speedups(curves):
    for name, points in curves.items():
        if name == "Rehearse":
            continue
        final = points[-1]
        print(f"{name}: {final['success_rate']:.1%} after {final['seconds']:.0f} s")
        # A checkpoint with no success matches nothing, even if the peer has none either.
        matches = [point for point in curves["Rehearse"] if point["success_rate"] >= max(final["success_rate"], 1e-9)]
        if matches:
            seconds = matches[0]["seconds"]
            print(f"  Rehearse matches it after {seconds:.0f} s, {final['seconds'] / seconds:.1f} times sooner")
        else:
            print("  Rehearse never matches it")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--root", type=Path, required=True, help="PushT's keypoints, as a LeRobot v3.0 dataset")
    parser.add_argument(
        "--output", type=Path, required=True, help="for the runs and the plot; finished runs are reused"
    )
    parser.add_argument("--minutes", type=float, default=30, help="for each of the peer's runs")
    parser.add_argument("--episodes", type=int, default=150)
    parser.add_argument("--seed", type=int, default=42, help="of Rehearse's run")
    options = parser.parse_args()
    root = options.root.absolute()
    output = options.output.absolute()
    output.mkdir(parents=True, exist_ok=True)
    seconds = 60 * options.minutes
    trainers = {
        "Rehearse": lambda: train_rehearse(root, options.seed, output / "rehearse"),
        "lerobot-train, tuned": lambda: train_peer(root, build_tuned_peer_flags(), output / "tuned", seconds, 40),
        "lerobot-train, defaults": lambda: train_peer(root, [], output / "defaults", seconds, 4),
    }
    results_path = output / "time_to_success.json"
    curves = json.loads(results_path.read_text()) if results_path.exists() else {}
    for name, train in trainers.items():
        if name in curves:
            continue
        curves[name] = []
        for elapsed_seconds, path in train():
            result = measure_pusht_success(path, options.episodes, FIRST_TEST_SEED)
            curves[name].append({"seconds": elapsed_seconds} | result)
            print(f"{name}: {result['success_rate']:.1%} after {elapsed_seconds:.0f} s", flush=True)
        results_path.write_text(json.dumps(curves, indent=2))
    plot_curves(curves, output / "time_to_success.png")
    print_speedups(curves)


if __name__ == "__main__":
    main()
