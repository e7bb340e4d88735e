"""The `data` section."""

from dataclasses import dataclass
from typing import Literal

from qvltrain.config.fields import option
from qvltrain.errors import UserError


@dataclass
class DataConfig:
    # A run is tied to its rows, not to the names of their files.
    train: list[str] = option([], free=True)
    val: list[str] = option([], free=True)
    max_length: int = option(8192, at_least=1)
    image_min_tokens: int = option(4, at_least=1)
    image_max_tokens: int = option(16384, at_least=1)
    system: str | None = option(None, text=True)
    shuffle: bool = True
    drop_last: bool = False
    on_bad_row: Literal["error", "skip"] = option("error", free=True)
    workers: int | Literal["auto"] = option("auto", at_least=0, free=True)
    cache_dir: str | None = option(None, free=True)

    def __post_init__(self) -> None:
        # A cap below the default minimum means the cap.
        if self.image_min_tokens == DataConfig.image_min_tokens:
            self.image_min_tokens = min(self.image_min_tokens, self.image_max_tokens)
        if self.image_min_tokens > self.image_max_tokens:
            raise UserError(f"data.image_min_tokens: must not exceed data.image_max_tokens ({self.image_max_tokens})")
