"""A trained poetry GPT, for use from Python."""

import secrets
from typing import Any

import torch

from rehearse.datamodules.poetry.generation_config import GenerationConfig
from rehearse.models.poetry.prompt import Prompt
from rehearse.models.poetry.sampling import PoemSampler


class Poet:
    def __init__(self, sampler: PoemSampler, bf16: bool) -> None:
        self.sampler = sampler
        self.bf16 = bf16

    @torch.inference_mode()
    def write(self, **request: Any) -> list[str]:
        """Takes `predict`'s flags, such as form="七绝" or count=5. Without a seed, each call gives other poems."""
        request.setdefault("seed", secrets.randbits(32))
        prompt = Prompt(GenerationConfig(**request), self.sampler.vocabulary)
        with torch.autocast(self.sampler.network.token_embedding.device.type, torch.bfloat16, self.bf16):
            return [poem.text for poem in self.sampler.write(prompt)]
