"""What a user asks `predict` to write."""

from dataclasses import dataclass

from rehearse.core.validation import require_at_most, require_non_negative, require_positive
from rehearse.datamodules.poetry.script import Script
from rehearse.errors import UserError

MAX_POEM_COUNT = 1_000_000
MAX_FIELD_LENGTH = 1000


@dataclass(frozen=True)
class GenerationConfig:
    """The fields are the flags of `PoetryData`, which describes them."""

    form: str | None = None
    title: str = ""
    keyword: str = ""
    prefix: str = ""
    acrostic: str = ""
    rhyme: str = ""
    count: int = 1
    temperature: float = 0.8
    top_k: int = 64
    top_p: float = 1.0
    seed: int = 0
    script: Script | None = None

    def __post_init__(self) -> None:
        require_positive("data", count=self.count, top_p=self.top_p)
        require_non_negative("data", temperature=self.temperature, top_k=self.top_k, seed=self.seed)
        require_at_most("data", 1, top_p=self.top_p)
        require_at_most("data", MAX_POEM_COUNT, count=self.count)
        require_at_most("data", 2**32, seed=self.seed)
        for name, value in vars(self).items():
            if isinstance(value, str) and len(value) > MAX_FIELD_LENGTH:
                raise UserError(f"--data.{name} has {len(value):,} characters. The limit is {MAX_FIELD_LENGTH:,}.")
