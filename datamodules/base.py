"""What every workload's data has in common."""

import warnings
from typing import Any, Protocol, override, runtime_checkable

import psutil
from pytorch_lightning import LightningDataModule, Trainer

from rehearse.core.rng import get_global_seed
from rehearse.core.validation import require_at_most, require_non_negative, require_positive
from rehearse.datamodules.loaders import MapDataset, ResumableLoader, ShardedEvaluationLoader
from rehearse.errors import UserError
from rehearse.storage.checkpoint_io import get_metadata
from rehearse.storage.lineage import Lineage

MAX_DEFAULT_WORKERS = 8
MAX_WORKERS = 256


@runtime_checkable
class SupportsFingerprint(Protocol):
    def fingerprint(self) -> dict[str, Any]:
        """Return named plain values that identify the data. A resume is rejected if one has changed."""


@runtime_checkable
class SupportsStatus(Protocol):
    def status(self) -> str:
        """Return a short text for the progress bar."""


class DataModule(LightningDataModule):
    """Turns datasets into batches that resume exactly and are sharded correctly among ranks.

    A subclass implements `samples`, and `fingerprint` if its data can change.

    Args:
        batch_size: Training samples in a batch, for each process.
        num_workers: Loader processes for each training process. By default a GPU gets up to 8 and the CPU none,
            since its cores are busy with the model.
        val_batch_size: Samples in a validation batch. By default `batch_size`.
        test_batch_size: Samples in a batch of `test` and `predict`. By default `val_batch_size`.
    """

    trainer: Trainer

    def __init__(
        self,
        batch_size: int = 8,
        num_workers: int | None = None,
        val_batch_size: int | None = None,
        test_batch_size: int | None = None,
    ) -> None:
        super().__init__()
        require_positive("data", batch_size=batch_size, val_batch_size=val_batch_size, test_batch_size=test_batch_size)
        require_non_negative("data", num_workers=num_workers)
        require_at_most("data", MAX_WORKERS, num_workers=num_workers)
        self.batch_size = batch_size
        self.val_batch_size = val_batch_size or batch_size
        self.test_batch_size = test_batch_size or self.val_batch_size
        self.num_workers = num_workers

        self.source_checkpoint: dict[str, Any] = {}  # the one being resumed, evaluated or fine-tuned
        self.is_fine_tuning = False
        self.lineage = Lineage()  # the source's; in `fit`, `setup` extends it with this run's data
        self.split_state: dict[str, Any] = {}  # stored in checkpoints, to reproduce the split
        self.is_data_optional = False
        self.has_data = True

    def attach_checkpoint(self, checkpoint: dict[str, Any], is_parent: bool) -> None:
        """Called before `setup` with the checkpoint of `--ckpt_path` or, if `is_parent`, that of `--init_from`."""
        metadata = get_metadata(checkpoint)
        self.source_checkpoint = checkpoint
        self.is_fine_tuning = is_parent
        self.lineage = Lineage.from_dict(metadata["lineage"]) if "lineage" in metadata else Lineage(is_complete=False)
        self.split_state = {} if is_parent else metadata.get("split", {})

    def samples(self, split: str) -> MapDataset:
        """Return the dataset for "train", "val", "test" or "predict". It may use the global random generators."""
        raise NotImplementedError

    def fingerprint(self) -> dict[str, Any]:
        return {"training samples": len(self.samples("train"))}

    def status(self) -> str:
        return ""

    @override
    def train_dataloader(self) -> ResumableLoader:
        # Lightning cannot tell that this loader follows its own counters.
        warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before the epoch ended")
        samples = self.samples("train")
        return ResumableLoader(samples, self.trainer, self.batch_size, self._get_worker_count(), get_global_seed())

    @override
    def val_dataloader(self) -> ShardedEvaluationLoader:
        return self._make_evaluation_loader("val", self.val_batch_size)

    @override
    def test_dataloader(self) -> ShardedEvaluationLoader:
        return self._make_evaluation_loader("test", self.test_batch_size)

    @override
    def predict_dataloader(self) -> ShardedEvaluationLoader:
        return self._make_evaluation_loader("predict", self.test_batch_size)

    @override
    def teardown(self, stage: str) -> None:
        if isinstance(loader := self.trainer.train_dataloader, ResumableLoader):
            loader.close()

    @override
    def on_exception(self, exception: BaseException) -> None:
        self.teardown("fit")

    def _make_evaluation_loader(self, split: str, batch_size: int) -> ShardedEvaluationLoader:
        samples = self.samples(split)
        if len(samples) == 0:
            raise UserError(f"The data has no {split} samples. Add data, or hold some out.")
        return ShardedEvaluationLoader(samples, self.trainer, batch_size, self._get_worker_count())

    def _get_worker_count(self) -> int:
        if self.num_workers is not None:
            return self.num_workers
        if self.trainer.strategy.root_device.type != "cuda":
            return 0
        cores_per_rank = len(psutil.Process().cpu_affinity()) // self.trainer.num_devices
        return max(1, min(MAX_DEFAULT_WORKERS, cores_per_rank - 1))
