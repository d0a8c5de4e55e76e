"""The options of `train embedding`."""

from dataclasses import dataclass
from typing import Literal

from taskzoo import TrainOptions, option


@dataclass(frozen=True)
class EmbeddingTrainOptions(TrainOptions):
    loss: Literal["auto", "cosine", "ranking", "softmax", "tsdae"] = option("auto", "auto goes by the data's shape.")
    matryoshka: tuple[int, ...] = option((), "Also train this many leading values alone. May repeat.", minimum=1)
    pooling: Literal["mean", "cls", "max"] | None = option(
        None, "By default the base's, mean for a plain encoder, and cls for tsdae."
    )
    negatives: Literal["given", "shuffled", "none"] = option(
        "given", "For ranking, besides the batch's: the data's own, another row's positive, or none."
    )
    hard_negatives: int = option(0, "For ranking: mine this many more negatives for each row.", minimum=0, maximum=64)
    teacher: str | None = option(None, "A cross-encoder that labels more pairs (Augmented SBERT).")
    silver_data: tuple[str, ...] = option((), "Pairs for the teacher, or texts to make pairs of. May repeat.")
    silver_pairs: int | None = option(
        None, "The most pairs to label. By default all that are given, or 4 for each gold pair.", minimum=1
    )
    miner: str | None = option(None, "The model that finds hard negatives and silver pairs. By default the base.")
    deletion: float = option(0.6, "For tsdae: the share of words to delete.", minimum=0, maximum=0.99)
