"""The output of `predict`: one Parquet file, with the recorded actions beside the predicted ones."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from torch import Tensor

from rehearse.core.files import atomic_write
from rehearse.datamodules.lerobot.dataset import Batch

PREDICTIONS_FILENAME = "predictions.parquet"
ROW_GROUP_SIZE = 2048


class PredictionWriter:
    """Each rank streams its shard to a part file, and `merge_parts` joins them in order."""

    def __init__(self, directory: Path, rank: int) -> None:
        self.directory = directory
        self.part_path = directory / f".predictions-{rank:05}.parquet"
        self.writer: pq.ParquetWriter | None = None
        self.pending_tables: list[pa.Table] = []

    def add(self, batch: Batch, predicted: Tensor) -> None:
        tensors = {
            "episode_index": batch.episode,
            "frame_index": batch.frame,
            "predicted_actions": predicted,
            "recorded_actions": batch.actions,
            "is_pad": batch.is_pad,
        }
        self.pending_tables.append(pa.table({name: _to_arrow(tensor) for name, tensor in tensors.items()}))
        if len(self.pending_tables) * len(predicted) >= ROW_GROUP_SIZE:
            self._flush()

    def close(self) -> None:
        self._flush()
        if self.writer:
            self.writer.close()

    def merge_parts(self) -> None:
        paths = sorted(self.directory.glob(".predictions-*.parquet"))
        with (
            atomic_write(self.directory / PREDICTIONS_FILENAME) as temporary_path,
            pq.ParquetWriter(temporary_path, pq.read_schema(paths[0])) as writer,
        ):
            for path in paths:
                for batch in pq.ParquetFile(path).iter_batches(ROW_GROUP_SIZE):
                    writer.write_batch(batch)
        for path in paths:
            path.unlink()

    def _flush(self) -> None:
        if self.pending_tables:
            table = pa.concat_tables(self.pending_tables)
            self.writer = self.writer or pq.ParquetWriter(self.part_path, table.schema)
            self.writer.write_table(table)
            self.pending_tables = []


def _to_arrow(tensor: Tensor) -> pa.Array:
    """Return one row for each index of the first axis, with the other axes as nested lists."""
    array = pa.array(tensor.cpu().flatten().numpy())
    for size in reversed(tensor.shape[1:]):
        array = pa.FixedSizeListArray.from_arrays(array, size)
    return array
