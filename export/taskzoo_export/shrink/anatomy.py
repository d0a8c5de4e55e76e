"""Finds a backbone's layers and their blocks, and builds smaller backbones, with no code per architecture."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from taskzoo import ModelError, Network
from taskzoo.forward import Forward
from taskzoo_export.shrink.feeding import Feed
from taskzoo_export.shrink.shapes import Block, Shape
from taskzoo_export.shrink.watching import Call, watching

_WIDTH_KEYS = ("intermediate_size", "hidden_dim")
_PER_LAYER_KEYS = ("layer_types",)


def _is_part(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or "Norm" in type(module).__name__


class Anatomy:
    """Where the parts of an encoder are. Names are those of modules inside one layer."""

    def __init__(self, network: Network, every_head: bool = False) -> None:
        self.network, self._forward = network, Forward(network)
        backbone, config = network.backbone, network.backbone.config
        self.depth: int = getattr(config, "num_hidden_layers", 0)
        lists = [
            x for x, each in backbone.named_modules() if isinstance(each, nn.ModuleList) and len(each) == self.depth
        ]
        keys = [key for key in _WIDTH_KEYS if isinstance(getattr(config, key, None), int)]
        if len(lists) != 1 or not keys:
            raise self._unknown("it is not one list of layers with one feed-forward width")
        self.path, self._width_key = lists[0], keys[0]
        self.layers: list[nn.Module] = list(backbone.get_submodule(self.path))
        self.feed_forward = self._feed_forward(getattr(config, self._width_key))
        ids = torch.arange(4, device=backbone.device)[None]
        with torch.no_grad(), watching([x for x in backbone.modules() if x in self.layers or _is_part(x)]) as calls:
            hidden = backbone(input_ids=ids)[0]
        self.norm_before, self.norm_after = self._norms(calls)
        self.attention = self._attention(calls, every_head)
        self.blocks = (self.attention, self.feed_forward)
        self._final = self._final_norm(calls, hidden)
        self._in_tuple = calls[self.layers[0]].in_tuple

    def _feed_forward(self, width: int) -> Block:
        """Its linear modules are those that grow in a model that is one unit wider."""
        with torch.device("meta"):
            wider = type(self.network.backbone)(self.config(Shape.even(tuple(range(self.depth)), 1, width + 1)))
        grown = dict(wider.get_submodule(self.path)[0].named_modules())
        linear = [(name, each) for name, each in self.layers[0].named_modules() if isinstance(each, nn.Linear)]
        ups = [name for name, each in linear if each.out_features != grown[name].out_features]
        downs = [name for name, each in linear if each.in_features != grown[name].in_features]
        if not ups or len(downs) != 1:
            raise self._unknown("its layers do not have one feed-forward block each")
        return Block(tuple(ups), downs[0], width)

    def _norms(self, calls: dict[nn.Module, Call]) -> tuple[str, str]:
        """In a layer that ends as `after(x + down(...))` with `x = before(...)`, those two norms; else empty names."""
        layer = self.layers[0]
        names = {each: name for name, each in layer.named_modules() if isinstance(each, nn.LayerNorm)}
        up, down = (layer.get_submodule(name) for name in (self.feed_forward.ins[0], self.feed_forward.out))
        before = [name for each, name in names.items() if torch.equal(calls[each].output, calls[up].input)]
        after = [name for each, name in names.items() if torch.equal(calls[each].output, calls[layer].output)]
        if not after:
            return "", ""
        total = calls[layer.get_submodule(after[0])].input
        if not before or not torch.allclose(total, calls[up].input + calls[down].output, atol=1e-4):
            raise self._unknown("its feed-forward blocks are not residual")
        return before[0], after[0]

    def _attention(self, calls: dict[nn.Module, Call], every_head: bool) -> Block:
        """The other linear modules. Whether heads can be taken out is found by trying."""
        layer, taken = self.layers[0], {*self.feed_forward.ins, self.feed_forward.out}
        names = {x: name for name, x in layer.named_modules() if isinstance(x, nn.Linear) and name not in taken}
        if len(used := [each for each in calls if each in names]) < 2:
            raise self._unknown("its layers do not have one attention block each")
        *ins, out = used
        given, down = calls[layer], calls[layer.get_submodule(self.feed_forward.out)]
        total = calls[layer.get_submodule(self.norm_before)].input if self.norm_before else given.output - down.output
        if not torch.allclose(total, given.input + calls[out].output, rtol=1e-3, atol=1e-3):
            raise self._unknown("its attention blocks are not residual")
        count = self.network.backbone.config.num_attention_heads
        block = Block(tuple(names[each] for each in ins), names[out], count, calls[out].input.shape[-1] // count)
        others, smaller = torch.arange(1, count, device=total.device), copy.deepcopy(layer)
        try:
            block.keep(smaller, others)
            kept = given.input_of(smaller.get_submodule(block.out), smaller, given.input)
            divisible = count > 1 and torch.allclose(kept, calls[out].input[..., block.columns(others)], atol=1e-4)
        except (IndexError, RuntimeError, ValueError):  # such as MPNet, which has a position bias for each head
            divisible = False
        return replace(block, divisible=divisible and not every_head)

    def _final_norm(self, calls: dict[nn.Module, Call], hidden: Tensor) -> nn.Module:
        """What lies between the last layer and the backbone's output."""
        last = calls[self.layers[-1]].output
        if torch.equal(last, hidden):
            return nn.Identity()
        for module, call in calls.items():
            if torch.equal(call.input, last) and torch.equal(call.output, hidden):
                return module
        raise self._unknown("its output is not that of its last layer")

    def _unknown(self, cause: str) -> ModelError:
        return ModelError(
            f"{type(self.network.backbone).__name__} cannot be shrunk: {cause}. "
            "Use a model of the BERT, DistilBERT, RoBERTa, XLM-R, MPNet or ModernBERT family."
        )

    def changes(self, shape: Shape) -> dict[str, Any]:
        """The entries of config.json that a shape sets."""
        config = self.network.backbone.config
        lists = {key: getattr(config, key, None) for key in _PER_LAYER_KEYS}
        return {
            config.attribute_map.get("num_hidden_layers", "num_hidden_layers"): len(shape.layers),
            self._width_key: max(shape.widths),
            **{key: [values[index] for index in shape.layers] for key, values in lists.items() if values},
        }

    def config(self, shape: Shape) -> Any:
        config = copy.deepcopy(self.network.backbone.config)
        config.update(self.changes(shape))
        return config

    def narrowed(self, index: int, members: Sequence[Tensor]) -> nn.Module:
        """A copy of one layer, with only these heads and units."""
        layer = copy.deepcopy(self.layers[index])
        for block, kept in zip(self.blocks, members, strict=True):
            block.keep(layer, kept)
        return layer

    def blank(self, shape: Shape) -> list[nn.Module]:
        """Layers of a shape, to be timed or to take saved weights."""
        device = self.network.backbone.device
        return [self.narrowed(index, [torch.arange(x, device=device) for x in both]) for index, both in shape.counts()]

    def live(self) -> Shape:
        """The original's own shape, without the members of zeros that an earlier shrinking left."""
        heads, widths = (tuple(len(block.live(layer)) for layer in self.layers) for block in self.blocks)
        return Shape(tuple(range(self.depth)), heads, widths)

    def parameters_of(self, shape: Shape) -> int:
        count: int = self.assemble(shape, self.blank(shape)).backbone.num_parameters()
        return count

    def stored(self, shape: Shape, layers: Sequence[nn.Module]) -> dict[str, Tensor]:
        """The layers' weights for a checkpoint, whose config has all the heads, and one width for all layers."""
        weights: dict[str, Tensor] = {}
        for number, layer in enumerate(layers):
            filled = self.attention.filled(layer, self.attention.count)
            filled |= self.feed_forward.filled(layer, max(shape.widths))
            weights |= {f"{number}.{name}": each for name, each in (layer.state_dict() | filled).items()}
        return weights

    def assemble(self, shape: Shape, layers: Sequence[nn.Module]) -> Network:
        """The network with other layers. It shares its embeddings and its head with the original."""
        backbone = self.network.backbone
        memo: dict[int, Any] = {id(each): each for each in backbone.parameters()}
        stack = memo[id(backbone.get_submodule(self.path))] = nn.ModuleList(layers)
        config = memo[id(backbone.config)] = self.config(shape)
        # Tracing chooses the attention function through the one config that all modules share.
        for module in stack.modules():
            if hasattr(module, "config"):
                module.config = config
        return replace(self.network, backbone=copy.deepcopy(backbone, memo))

    def sum_of(self, layer: nn.Module, calls: dict[nn.Module, Call]) -> Tensor:
        """The residual stream just after a layer's feed-forward block was added to it."""
        return calls[layer.get_submodule(self.norm_after)].input if self.norm_after else calls[layer].output

    def parts(self, layer: nn.Module) -> list[nn.Module]:
        """What to watch for `sum_of`, and the modules out of the blocks."""
        return [layer, *(layer.get_submodule(name) for name in (self.norm_after, *(x.out for x in self.blocks)))]

    def output_of(self, index: int, total: Tensor) -> Tensor:
        """The output of one of the original's layers, from its `sum_of`."""
        output: Tensor = self.layers[index].get_submodule(self.norm_after)(total) if self.norm_after else total
        return output

    def answer(self, hidden: Tensor, feed: Feed) -> Tensor:
        """The network's output, from that of a last layer."""
        return self._forward.finish(self._final(hidden), *feed)

    def calls(self, feed: Feed) -> list[Call]:
        """What each layer is given for a batch, without running any. All have the first one's input."""

        def skip(hidden_states: Tensor | None = None, *_: Any, **keywords: Any) -> Any:
            hidden = next(iter(keywords.values())) if hidden_states is None else hidden_states
            return (hidden,) if self._in_tuple else hidden

        try:
            for layer in self.layers:
                layer.forward = skip
            with watching(self.layers) as calls:
                self._forward.hidden(*feed)
        finally:
            for layer in self.layers:
                del layer.forward
        return [calls[layer] for layer in self.layers]
