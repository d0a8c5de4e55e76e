"""Candidates for masks over HTTP, as huggingface_hub's `fill_mask` expects them."""

from typing import Any

from taskzoo import InputError, Wire, WireRequest
from taskzoo.options import parse
from taskzoo.wire import at_most
from taskzoo_mlm.masks import mask_pattern
from taskzoo_mlm.predict import DEFAULT_TOP_K, Candidate, MlmOptions

MAX_REPLY_CHARS = 16_000_000
_FIELD_CHARS = 80
"""What a candidate takes besides its text."""


class MlmWire(Wire):
    shape = "fill-mask"
    examples = ("She poured the [MASK] into two cups.", "The [MASK] sailed into the [MASK] at dawn.")

    def results(self, request: WireRequest) -> Any:
        """Each candidate holds its whole text, so a small request can ask for a huge reply."""
        at_most(request.parameters, targets=256)
        options = parse(MlmOptions, request.parameters)
        pattern = mask_pattern(self.model.pipeline.settings["mask_token"])
        chars = sum((len(x) + _FIELD_CHARS) * len(pattern.findall(x)) for x in request.items if isinstance(x, str))
        if chars * (options.top_k or len(options.targets or ()) or DEFAULT_TOP_K) > MAX_REPLY_CHARS:
            raise InputError(f"The reply would pass {MAX_REPLY_CHARS:,} characters. Send less text, or lower top_k.")
        return super().results(request)

    def answer(self, request: WireRequest) -> Any:
        """A list of candidates for a text with one mask, and a list of such lists for a text with several."""
        found = [[list(map(_reply, candidates)) for candidates in masks] for masks in self.results(request)]
        return request.as_asked([masks if len(masks) > 1 else masks[0] for masks in found])


def _reply(candidate: Candidate) -> dict[str, Any]:
    return {
        "sequence": candidate.text,
        "score": candidate.score,
        "token": candidate.token_id,
        "token_str": candidate.token,
    }
