"""Answers over HTTP, as huggingface_hub's `question_answering` expects them."""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar

from taskzoo import Wire, WireRequest
from taskzoo.wire import at_most
from taskzoo_qa.spans import Answer

_LIGHTHOUSE = (
    "The lighthouse on the north cape was built in 1874 from local granite. Its lamp burned whale oil at first, and "
    "was made electric in 1931. The last keeper left in 1989, and the tower is now a museum of the herring trade."
)
_NO_ANSWER = Answer("", 0, 0, 0.0)
"""For a context without a word."""


class QaWire(Wire):
    shape = "question-answering"
    examples = (
        {"question": "What was the lighthouse built from?", "context": _LIGHTHOUSE},
        {"question": "When did the last keeper leave?", "context": _LIGHTHOUSE},
    )
    renamed: ClassVar[Mapping[str, str]] = {
        "max_answer_len": "max_answer_tokens",
        "handle_impossible_answer": "allow_no_answer",
    }
    fixed: ClassVar[Mapping[str, Collection[Any]]] = {
        "align_to_words": (True,),
        **dict.fromkeys(("doc_stride", "max_question_len", "max_seq_len"), ()),
    }

    def results(self, request: WireRequest) -> Any:
        at_most(self.options(request.parameters), top_k=100, max_answer_tokens=128)
        return super().results(request)

    def answer(self, request: WireRequest) -> Any:
        """The type of a reply follows from the request, never from how many answers were found."""
        found = [list(map(_reply, answers or [_NO_ANSWER])) for answers in self.results(request)]
        return request.as_asked(found if request.parameters.get("top_k", 1) != 1 else [each[0] for each in found])


def _reply(answer: Answer) -> dict[str, Any]:
    return {"answer": answer.text, "score": answer.score, "start": answer.start, "end": answer.end}
