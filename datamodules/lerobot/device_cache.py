"""Training frames kept in GPU memory. At a few milliseconds a step, workers cannot deliver full-size images in time."""

import math

import torch
from torch import Tensor

from rehearse.core.console import print_info, print_warning
from rehearse.datamodules.lerobot.dataset import Batch

ALLOCATION_BATCH_INDEX = 20  # by then the model, its optimizer and its CUDA graph have taken their memory
MAX_FREE_MEMORY_FRACTION = 0.5


class DeviceFrameCache:
    """Stores the images of training batches as they pass, and fills in batches that arrive without images.

    Attributes:
        is_resident: For each sample, whether the device has its images. It is in shared memory, and workers leave out
            the images of a batch whose samples are all resident.
    """

    def __init__(self, sample_count: int, limit_gb: float | None) -> None:
        self.limit_bytes = math.inf if limit_gb is None else limit_gb * 1e9
        self.is_resident: Tensor = torch.zeros(sample_count, dtype=torch.bool).share_memory_()
        self.images: list[Tensor] = []  # (samples, H, W, 3) uint8 for each camera
        self.batch_count = 0

    def complete_batch(self, batch: Batch, host_indices: Tensor) -> Batch:
        """Return `batch`, which is on the device, with its images. `host_indices` is its `index` on the CPU."""
        if not batch.images:
            return batch._replace(images=self._read(batch))
        if self.batch_count == ALLOCATION_BATCH_INDEX:
            self._allocate(batch)
        self.batch_count += 1
        if self.images:
            self._write(batch)
            self.is_resident[host_indices] = True
        return batch

    def _read(self, batch: Batch) -> list[Tensor]:
        return [images.index_select(0, batch.index) for images in self.images]

    def _write(self, batch: Batch) -> None:
        for cached_images, images in zip(self.images, batch.images, strict=True):
            cached_images.index_copy_(0, batch.index, images)

    def _allocate(self, batch: Batch) -> None:
        """Adopt the cache only if it fits, and returns this batch's images unchanged."""
        sample_count = len(self.is_resident)
        required_bytes = sample_count * sum(images[0].numel() for images in batch.images)
        free_bytes, _ = torch.cuda.mem_get_info(batch.index.device)
        if required_bytes > min(self.limit_bytes, MAX_FREE_MEMORY_FRACTION * free_bytes):
            return
        try:
            self.images = [images.new_empty(sample_count, *images.shape[1:]) for images in batch.images]
            self._write(batch)
            if not all(torch.equal(*pair) for pair in zip(self._read(batch), batch.images, strict=True)):
                raise RuntimeError("it returned other images than were stored")
        except RuntimeError as error:
            self.images = []
            print_warning(f"Frames are not cached on the GPU: {str(error).splitlines()[0]}")
        else:
            print_info(f"Device cache: {required_bytes / 1e9:.3g} GB of frames stay on the GPU.")
