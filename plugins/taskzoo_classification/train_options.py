"""The options of `train classification`."""

from dataclasses import dataclass
from typing import Literal

from taskzoo import HeadTrainOptions, option


@dataclass(frozen=True)
class ClassificationTrainOptions(HeadTrainOptions):
    objective: Literal["auto", "classes", "score"] = option(
        "auto", "Learn classes or one score. By default, as the data suggests."
    )
