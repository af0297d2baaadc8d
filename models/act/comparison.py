"""Testing several checkpoints and values of `n_action_steps` on the same seeds."""

import glob
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rehearse.core.console import print_info
from rehearse.core.files import expand_user
from rehearse.errors import UserError
from rehearse.models.act.actor import Actor
from rehearse.models.act.rollouts import RolloutEvaluator
from rehearse.storage.run_policy import find_run_policy

type ComparisonRow = dict[str, Any]


def find_comparison_checkpoints(patterns: list[str]) -> list[Path]:
    """Expand files, globs and run directories. A directory stands for its policy."""
    paths = []
    for pattern in patterns:
        expanded = expand_user(pattern)
        matches = [expanded] if expanded.exists() else sorted(map(Path, glob.glob(str(expanded))))  # noqa: PTH207
        if not matches:
            raise UserError(f"--model.rollout.compare_checkpoints has {pattern}, which matches no checkpoint.")
        paths += [find_run_policy(path).path if path.is_dir() else path for path in matches]
    return list(dict.fromkeys(paths))


def compare_policies(
    evaluator: RolloutEvaluator, actors: Iterable[tuple[str, int, Actor]], step_counts: list[int], seeds: range
) -> list[ComparisonRow]:
    """Evaluate each (name, step, actor) at each of `step_counts`. `evaluator` holds the first actor's own results."""
    rows = []
    for actor_index, (name, step, actor) in enumerate(actors):
        own_settings = (evaluator.n_action_steps, evaluator.temporal_ensemble_coeff)
        for settings in dict.fromkeys([own_settings, *((count, None) for count in step_counts)]):
            row_evaluator = evaluator
            if actor_index > 0 or settings != own_settings:
                row_evaluator = RolloutEvaluator(evaluator.simulator, *settings)
                row_evaluator.evaluate(actor.act_on_batch, seeds)
            row = {
                "checkpoint": name,
                "step": step,
                "n_action_steps": settings[0],
                "temporal_ensemble_coeff": settings[1],
            }
            rows.append(row | row_evaluator.summarize())
    return rows


def print_comparison(rows: list[ComparisonRow]) -> None:
    width = max(len(row["checkpoint"]) for row in rows)
    print_info(f"{'checkpoint':{width}}  {'step':>7}  n_action_steps  success  95% interval  mean reward")
    for row in rows:
        low, high = row["success_rate_interval"]
        execution = row["n_action_steps"] if row["temporal_ensemble_coeff"] is None else "ensembled"
        print_info(
            f"{row['checkpoint']:{width}}  {row['step']:7}  {execution:>14}  {row['success_rate']:7.1%}  "
            f"{f'{low:.0%} to {high:.0%}':>12}  {row['mean_reward']:11.3f}"
        )
