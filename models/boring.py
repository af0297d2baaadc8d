"""The smallest complete workload. Copy it, with datamodules/boring.py and configs/boring.yaml, to start your own."""

import torch
import torch.nn.functional as F
from pytorch_lightning import LightningModule
from pytorch_lightning.utilities.types import OptimizerLRSchedulerConfig
from torch import Tensor, nn

from rehearse.core.validation import require_positive

type Batch = tuple[Tensor, Tensor]


class BoringModel(LightningModule):
    """Learns to map one signal to another.

    Args:
        network: Maps (B, 8, T) to (B, 2, T). By default one convolution with a kernel of 5.
        lr: Adam's learning rate.
        compile: Whether to run the network through `torch.compile`.
    """

    def __init__(self, network: nn.Module | None = None, lr: float = 1e-3, compile: bool = False) -> None:
        super().__init__()
        require_positive("model", lr=lr)
        self.network = nn.Conv1d(8, 2, kernel_size=5, padding="same") if network is None else network
        self.lr = lr
        if compile:
            self.network.compile()  # in place, so that the weights keep their names in checkpoints

    def forward(self, signal: Tensor) -> Tensor:
        output: Tensor = self.network(signal)
        return output

    def training_step(self, batch: Batch) -> Tensor:
        signal, target = batch
        return F.mse_loss(self(signal).float(), target)

    def validation_step(self, batch: Batch) -> None:
        self._log_loss("val", batch)

    def test_step(self, batch: Batch) -> None:
        self._log_loss("test", batch)

    def predict_step(self, batch: Batch) -> Tensor:
        with torch.autocast(self.device.type, enabled=False):
            return self.forward(batch[0])

    def _log_loss(self, split: str, batch: Batch) -> None:
        loss = F.mse_loss(self.predict_step(batch), batch[1])
        self.log(f"{split}/loss", loss, batch_size=len(batch[1]), sync_dist=True)

    def configure_optimizers(self) -> OptimizerLRSchedulerConfig:
        eps = 1e-4 if self.trainer.precision.startswith("16") else 1e-8
        optimizer = torch.optim.Adam(self.parameters(), self.lr, eps=eps, fused=True)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=5, cooldown=5)
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "monitor": "val/loss", "strict": False},
        }
