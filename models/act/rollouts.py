"""Running a policy in a simulator, and reporting its success."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import batched
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from scipy.stats import binomtest
from torch import Tensor

from rehearse.core.console import print_info, track_progress
from rehearse.core.distributed import all_gather_objects, get_rank_and_world_size
from rehearse.core.rng import preserve_rng_state
from rehearse.models.act.lerobot_policy import build_temporal_ensembler
from rehearse.simulation.interface import EpisodeResult, Rollout, Simulator
from rehearse.simulation.rollout_video import write_rollout_video

type ChunkPolicy = Callable[[list[dict[str, NDArray[Any]]]], Tensor]  # B observations to (B, T, A) actions on the CPU


class RolloutEvaluator:
    """Runs episodes side by side, so that they share inference calls.

    Args:
        simulator: The task.
        n_action_steps: How many actions of each chunk are executed.
        temporal_ensemble_coeff: If set, the policy runs at every step and its predictions are averaged.
        video_count: How many successes, and how many failures, keep their trace for a video.
    """

    def __init__(
        self,
        simulator: Simulator,
        n_action_steps: int,
        temporal_ensemble_coeff: float | None = None,
        video_count: int = 0,
    ) -> None:
        self.simulator = simulator
        self.n_action_steps = n_action_steps
        self.temporal_ensemble_coeff = temporal_ensemble_coeff
        self.video_count = video_count
        self.results: list[EpisodeResult] = []

    def evaluate(self, policy: ChunkPolicy, seeds: range) -> dict[str, float]:
        """Shard the seeds among the ranks. Every rank gets all the results."""
        rank, world_size = get_rank_and_world_size()
        shards = all_gather_objects(self.run_episodes(policy, seeds[rank::world_size]))
        self.results = sorted((result for shard in shards for result in shard), key=lambda result: result.seed)
        return {
            "success_rate": sum(result.success for result in self.results) / len(seeds),
            "mean_reward": sum(max(result.rewards) for result in self.results) / len(seeds),
        }

    def run_episodes(self, policy: ChunkPolicy, seeds: Sequence[int]) -> list[EpisodeResult]:
        results = []
        counts_by_success = Counter[bool]()
        with (
            preserve_rng_state(torch.device("cpu")),  # an environment may use the global generators
            self.simulator.open(keep_traces=self.video_count > 0) as start_rollout,
            track_progress("Rollouts", len(seeds)) as advance,
        ):
            for batch_seeds in batched(seeds, self.simulator.batch_size, strict=False):
                rollouts = [start_rollout(seed) for seed in batch_seeds]
                self._run_batch(policy, rollouts)
                for rollout in rollouts:
                    result = rollout.finish()
                    counts_by_success[result.success] += 1
                    needs_trace = counts_by_success[result.success] <= self.video_count
                    results.append(result if needs_trace else result._replace(trace=[]))
                advance(len(rollouts))
        return results

    def _run_batch(self, policy: ChunkPolicy, rollouts: list[Rollout]) -> None:
        ensembler = None
        while active_indices := [index for index, rollout in enumerate(rollouts) if rollout.is_running]:
            chunks = policy([rollouts[index].observe() for index in active_indices])
            if self.temporal_ensemble_coeff is not None:
                ensembler = ensembler or build_temporal_ensembler(self.temporal_ensemble_coeff, chunks.shape[1])
                all_chunks = chunks.new_zeros(len(rollouts), *chunks.shape[1:])  # it keeps a row for each episode
                all_chunks[active_indices] = chunks
                chunks = ensembler.update(all_chunks)[active_indices, None]
            for index, chunk in zip(active_indices, chunks[:, : self.n_action_steps].numpy(), strict=True):
                for action in chunk:
                    if rollouts[index].is_running:
                        rollouts[index].step(action)

    def summarize(self) -> dict[str, Any]:
        """Return the success rate with its 95% Wilson interval, which stays sensible at 0% and 100%."""
        success_count = sum(result.success for result in self.results)
        interval = binomtest(success_count, len(self.results)).proportion_ci(method="wilson")
        return {
            "success_rate": success_count / len(self.results),
            "success_rate_interval": [float(interval.low), float(interval.high)],
            "mean_reward": sum(max(result.rewards) for result in self.results) / len(self.results),
        }

    def report(self, directory: Path) -> dict[str, Any]:
        """Write the videos, and return the entries for results.json."""
        if not self.results:
            return {}
        summary = self.summarize()
        low, high = summary["success_rate_interval"]
        counts = f"{sum(result.success for result in self.results)} of {len(self.results)}"
        print_info(
            f"Success rate: {100 * summary['success_rate']:.4g}%, {counts} (95% interval {low:.0%} to {high:.0%})"
        )
        for name, success in (("successes", True), ("failures", False)):
            results = [result for result in self.results if result.success == success and result.trace]
            path = directory / f"{name}.mp4"
            if write_rollout_video(self.simulator, results[: self.video_count], path):
                print_info(f"Video: {path}")
        execution = {"n_action_steps": self.n_action_steps, "temporal_ensemble_coeff": self.temporal_ensemble_coeff}
        episodes = [
            {
                "seed": result.seed,
                "success": result.success,
                "reward": max(result.rewards),
                "sum_reward": sum(result.rewards),
                "stage": self.simulator.describe_stage(result),
                "steps": len(result.rewards),
            }
            for result in self.results
        ]
        return summary | {"simulation": self.simulator.settings | execution, "episodes": episodes}
