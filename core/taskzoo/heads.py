"""The head of a transformers model as a module of its own, with no code per architecture. Imports torch."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPoolingAndCrossAttentions

from taskzoo.errors import ModelError
from taskzoo.pretrained import Pretrained, takes_token_types
from taskzoo.rows import Axis
from taskzoo.task import Network


def logits_of(output: Any) -> Tensor:
    """Of a model's output. A span head's start and end logits make a last axis of 2."""
    if hasattr(output, "start_logits"):
        return torch.stack((output.start_logits, output.end_logits), -1)
    logits: Tensor = output.logits
    return logits


class _StandIn(nn.Module):
    """Takes a backbone's place, and gives back as its output the hidden states that it is fed."""

    def __init__(self, backbone: Any) -> None:
        super().__init__()
        # A copy, so that each layer of the traced graph has one name.
        self.pooler = copy.deepcopy(getattr(backbone, "pooler", None))

    def forward(self, *_: Any, inputs_embeds: Tensor, **__: Any) -> Any:
        pooled = None if self.pooler is None else self.pooler(inputs_embeds)
        return BaseModelOutputWithPoolingAndCrossAttentions(last_hidden_state=inputs_embeds, pooler_output=pooled)


class Head(nn.Module):
    """Runs a model's own forward without its backbone. It shares the model's weights."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = copy.copy(model)
        self.model._modules = {**model._modules, model.base_model_prefix: _StandIn(model.base_model)}

    def forward(self, hidden: Tensor, mask: Tensor | None = None) -> Tensor:
        """(items, tokens, width) with its mask, or (tokens, width) with each token on its own, to (..., outputs)."""
        sequences = hidden[:, None] if mask is None else hidden
        return logits_of(self.model(inputs_embeds=sequences, attention_mask=mask, return_dict=True)).flatten(1)


def network_of(base: Pretrained, axis: Axis) -> Network:
    """A model as backbone and head, checked on one input against the whole.

    An "item" head that reads only the first token gets the axis "position", so that the backbone's last layer can
    skip the other tokens.
    """
    model = base.model.eval()
    head = Head(model).eval()
    ids = torch.tensor(base.encoder().texts(["one 2 three 4"]).tokens["input_ids"])[None]
    trials: list[tuple[Axis, Tensor]]
    try:
        with torch.no_grad():
            hidden, expected = model.base_model(ids)[0], logits_of(model(ids, return_dict=True))
            if axis != "item":
                trials = [(axis, head(hidden[0])[None])]
            else:
                trials = [("position", head(hidden[:, 0])), (axis, head(hidden, torch.ones_like(ids)))]
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
        raise _inseparable(model, f"{type(error).__name__}: {error}") from error
    for found, actual in trials:
        if actual.shape == expected.shape and torch.allclose(actual, expected, 1e-4, 1e-4, equal_nan=True):
            return Network(model.base_model, head, found, takes_token_types(model.base_model, base.tokenizer))
    raise _inseparable(model, "it gives other logits")


def _inseparable(model: Any, cause: str) -> ModelError:
    return ModelError(
        f"The head of {type(model).__name__} does not run apart from its backbone ({cause}). "
        "Use a model of the BERT, DistilBERT, RoBERTa, XLM-R, MPNet or ModernBERT family."
    )
