"""The options of `train generation`."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from taskzoo import Data, InputError, option
from taskzoo.fitting.scratch_options import ScratchOptions
from taskzoo.train_request import MOST

FULL_RATE, LORA_RATE, SCRATCH_RATE = 5e-5, 3e-4, 5e-4


@dataclass(frozen=True)
class GenerationTrainOptions(ScratchOptions):
    batch_size: int = option(8, "Examples in one batch.", minimum=1, maximum=MOST)
    learning_rate: float | None = option(  # type: ignore[assignment]
        None, "The peak rate: 5e-5, 3e-4 with LoRA, or 5e-4 from nothing.", minimum=0
    )
    lora_rank: int = option(
        0, "Train LoRA adapters of this rank, and merge them. 0 trains every weight.", minimum=0, maximum=1024
    )
    pack: bool = option(False, "Fill each row with several plain texts, up to the length limit.")

    quick_scoring: ClassVar[Mapping[str, Any]] = {"generate": False}

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.lora_rank and self.from_nothing:
            raise InputError("LoRA adapts trained weights, and a model from nothing has none. Leave out --lora-rank.")
        if self.learning_rate is None:
            rate = SCRATCH_RATE if self.from_nothing else LORA_RATE if self.lora_rank else FULL_RATE
            object.__setattr__(self, "learning_rate", rate)

    def write_untrained(self, data: Data, folder: Path, max_length: int | None) -> None:
        from taskzoo_generation.train import write_untrained

        write_untrained(self, data, folder, max_length)
