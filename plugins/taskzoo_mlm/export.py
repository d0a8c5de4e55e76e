"""A masked language model, described for export."""

from collections.abc import Sequence

from taskzoo import Export, ExportRequest, Floats, ModelError, Source, calibration_texts
from taskzoo.heads import network_of
from taskzoo.pretrained import Pretrained, open_pretrained, tokenizer_json
from taskzoo.samples.selections import fewer_gate_texts
from taskzoo.stock import Stock
from taskzoo_mlm.masks import with_masks

AUTO_CLASS = "AutoModelForMaskedLM"


class _Reference(Stock):
    pipeline_task = "fill-mask"

    def observe(self, inputs: Sequence[str]) -> list[Floats]:
        return [each.logits for each in self.read(self._respelt(inputs), only=self.tokenizer.mask_token_id)]

    def predict(self, inputs: Sequence[str], batch_size: int) -> object:
        """The library's pipeline has no windows, so it gets the text round the first mask."""
        mask, reach = self.tokenizer.mask_token, self.max_length // 2
        texts = []
        for text in self._respelt(inputs):
            tokens = self.tokenizer(text, add_special_tokens=False, verbose=False) if len(text) > reach else None
            if tokens and len(tokens["input_ids"]) > self.max_length - 2:
                first = max(tokens["input_ids"].index(self.tokenizer.mask_token_id) - reach, 0)
                text = text[min(tokens.token_to_chars(first).start, text.index(mask)) :]
            texts.append(text)
        limit = {"truncation": True, "max_length": self.max_length}
        return self.pipeline(texts, batch_size=batch_size, tokenizer_kwargs=limit)

    def _respelt(self, inputs: Sequence[str]) -> list[str]:
        own = self.tokenizer.mask_token
        return [text.replace("[MASK]", own).replace("<mask>", own) for text in inputs]


def check_mask(source: Source, base: Pretrained) -> None:
    if base.tokenizer.mask_token is None:
        raise ModelError(f"The tokenizer of {source.name} has no mask token. Use a model such as BERT or RoBERTa.")


def describe(request: ExportRequest) -> Export:
    base = open_pretrained(request.source, AUTO_CLASS, request.max_length)
    check_mask(request.source, base)
    return Export(
        network=network_of(base, "position"),
        tokenizer_json=tokenizer_json(base.tokenizer),
        max_length=base.max_length,
        reference=_Reference(base),
        calibration=[with_masks(text) for text in calibration_texts()],
        samples=[with_masks(text) for text in fewer_gate_texts()],
        settings={"mask_token": base.tokenizer.mask_token, "special_ids": sorted(set(base.tokenizer.all_special_ids))},
    )
