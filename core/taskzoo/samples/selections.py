"""Gate and calibration inputs for tasks that need fewer texts, or questions. A model wrote the questions."""

from dataclasses import dataclass
from importlib.resources import files

from taskzoo.samples import gate_texts

_SHORT_CHARS = 200
_PASSAGES_IN_LONG_CONTEXT = (4, 8, 16)


@dataclass(frozen=True)
class Question:
    question: str
    context: str
    """A passage that answers it."""


def fewer_gate_texts() -> list[str]:
    """Every short text, and a third of the long ones, where most of the gate's time would go."""
    texts = gate_texts()
    long = sorted((text for text in texts if len(text) > _SHORT_CHARS), key=len, reverse=True)
    return [text for text in texts if len(text) <= _SHORT_CHARS] + long[::3]


def calibration_questions() -> list[Question]:
    return _questions("calibration_questions.txt")


def gate_questions() -> list[Question]:
    """Shares no passage with `calibration_questions`."""
    return _questions("gate_questions.txt")


def _questions(name: str) -> list[Question]:
    """A line holds a passage and its questions. Runs of passages joined reach and pass most models' limits."""
    lines = [line.split(" | ") for line in files(__package__).joinpath(name).read_text("utf-8").splitlines()]
    questions = [Question(question, passage) for passage, *asked in lines for question in asked]
    for count in _PASSAGES_IN_LONG_CONTEXT:
        questions.append(Question(lines[count - 2][1], " ".join(line[0] for line in lines[:count])))
    return questions
