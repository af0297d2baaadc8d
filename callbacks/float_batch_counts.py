"""Correct means for what a model logs on several ranks."""

from typing import Any, override

from pytorch_lightning import Callback, Trainer

from rehearse.core.lightning_internals import convert_batch_counts_to_float


class FloatBatchCounts(Callback):
    """Makes `self.log(..., sync_dist=True)` weight each sample once when the ranks' shards differ in size.

    Lightning averages the ranks' sample counts as integers, so 6 and 7 give 6 and the metric is 8% too high.
    """

    @override
    def on_validation_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        convert_batch_counts_to_float(trainer)

    on_test_batch_end = on_validation_batch_end
