"""Training defaults for tasks that put a new head on an encoder."""

from dataclasses import dataclass

from taskzoo.options import option
from taskzoo.train_request import TrainOptions


@dataclass(frozen=True)
class HeadTrainOptions(TrainOptions):
    """A head that starts at random needs more steps, and larger ones, than a model that is only adapted."""

    epochs: float = option(3.0, "Passes over the data.", minimum=1e-6)
    batch_size: int = option(16, "Examples in one batch.", minimum=1)
    learning_rate: float = option(5e-5, "The peak learning rate.", minimum=0)
