"""The options of `train mlm`."""

from dataclasses import dataclass
from pathlib import Path

from taskzoo import Data, option
from taskzoo.fitting.scratch_options import ScratchOptions
from taskzoo_mlm.masks import MASKED_SHARE

ADAPTING_RATE, SCRATCH_RATE = 2e-5, 5e-4


@dataclass(frozen=True)
class MlmTrainOptions(ScratchOptions):
    learning_rate: float | None = option(None, "The peak rate: 2e-5, or 5e-4 from nothing.", minimum=0)  # type: ignore[assignment]
    masked_share: float = option(MASKED_SHARE, "The share of the tokens to predict.", minimum=0.01, maximum=1)
    pack: bool = option(False, "Join consecutive texts up to the length limit, as for hard-wrapped lines.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.learning_rate is None:
            object.__setattr__(self, "learning_rate", SCRATCH_RATE if self.from_nothing else ADAPTING_RATE)

    def write_untrained(self, data: Data, folder: Path, max_length: int | None) -> None:
        from taskzoo_mlm.train import write_untrained

        write_untrained(self, data, folder, max_length)
