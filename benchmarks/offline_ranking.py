"""How well the offline metrics rank checkpoints against their closed-loop success, as Spearman's correlation.

python benchmarks/offline_ranking.py CHECKPOINT... [--episodes 100]
"""

import argparse
import contextlib
import io
import json
import re
from pathlib import Path

from scipy.stats import spearmanr

from rehearse.cli import main as run_command


def evaluate_checkpoint(path, flags):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        run_command(["test", f"--ckpt_path={path}", "--model.rollout.videos=0", *flags])
    results = json.loads(Path(re.search(r"Results: (.*)", output.getvalue())[1]).read_text())
    step_count = results["simulation"]["n_action_steps"]
    replay = next(row for row in results["replay"] if row["n_action_steps"] == step_count)
    return {
        "success_rate": results["success_rate"],
        "mae": results["mae"],
        "replay mae": replay["mae"],
        "chunk_jump": replay["chunk_jump"],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkpoints", nargs="+", type=Path)
    parser.add_argument("--episodes", type=int, default=100)
    options, flags = parser.parse_known_args()
    rows = []
    for path in options.checkpoints:
        rows.append(evaluate_checkpoint(path, [f"--model.rollout.episodes={options.episodes}", *flags]))
        print(path.name, {name: round(value, 3) for name, value in rows[-1].items()}, flush=True)
    success_rates = [row["success_rate"] for row in rows]
    for name in list(rows[0])[1:]:
        correlation = spearmanr([-row[name] for row in rows], success_rates).statistic
        print(f"{name}: {correlation:+.2f}, where +1 means that a lower value always goes with more success")


if __name__ == "__main__":
    main()
