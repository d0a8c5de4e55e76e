"""What a model's files say, as the settings that a pipeline gets."""

from taskzoo import Source
from taskzoo.adopting import Adoption

USUAL_LENGTH = 384
"""The window that SQuAD models are trained and scored with."""


def adopt(source: Source) -> Adoption:
    return Adoption("token", usual_length=USUAL_LENGTH)
