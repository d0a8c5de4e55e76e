"""Finds a backbone's layers and feed-forward blocks, and builds smaller backbones, with no code per architecture."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from taskzoo import ModelError, Network
from taskzoo.forward import Forward
from taskzoo_export.shrink.feeding import Feed

_WIDTH_KEYS = ("intermediate_size", "hidden_dim")
_PER_LAYER_KEYS = ("layer_types",)


@dataclass(frozen=True)
class Shape:
    layers: tuple[int, ...]
    """The original's layers that are kept, from 0. Each also stands in for the removed ones that follow it."""
    width: int
    """Feed-forward units in each."""

    def __str__(self) -> str:
        return f"layers {', '.join(map(str, self.layers))} with {self.width} units each"

    def ends(self, depth: int) -> list[int]:
        """For each kept layer, the layer of the original whose output it should give."""
        return [following - 1 for following in (*self.layers[1:], depth)]


@dataclass(frozen=True)
class Call:
    """One call of a module, as `watching` saw it."""

    input: Tensor
    output: Tensor
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    in_tuple: bool

    def repeat(self, module: nn.Module, hidden: Tensor) -> Tensor:
        """The same call, with its masks and positions, on another module and input."""
        return _first(module(hidden, *self.args, **self.kwargs))


def _first(output: Any) -> Tensor:
    first: Tensor = output if isinstance(output, Tensor) else output[0]
    return first


def _is_part(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or "Norm" in type(module).__name__


@contextmanager
def watching(modules: Sequence[nn.Module]) -> Iterator[dict[nn.Module, Call]]:
    """The latest call of each module, in the order in which their first calls ended."""
    calls: dict[nn.Module, Call] = {}

    def note(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        rest = dict(kwargs)
        hidden = args[0] if args else rest.pop(next(iter(rest)))
        calls[module] = Call(hidden, _first(output), args[1:], rest, not isinstance(output, Tensor))

    with ExitStack() as stack:
        for module in dict.fromkeys(modules):
            stack.enter_context(module.register_forward_hook(note, with_kwargs=True))
        yield calls


class Anatomy:
    """Where the parts of an encoder are. Names are those of modules inside one layer."""

    def __init__(self, network: Network) -> None:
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
        self.width: int = getattr(config, self._width_key)
        self.ups, self.down = self._feed_forward()
        ids = torch.arange(4, device=backbone.device)[None]
        with torch.no_grad(), watching([x for x in backbone.modules() if x in self.layers or _is_part(x)]) as calls:
            hidden = backbone(input_ids=ids)[0]
        self.norm_before, self.norm_after = self._norms(calls)
        self._final = self._final_norm(calls, hidden)
        self._in_tuple = calls[self.layers[0]].in_tuple

    def _feed_forward(self) -> tuple[list[str], str]:
        """The linear modules into and out of the units: those that grow in a model that is one unit wider."""
        with torch.device("meta"):
            wider = type(self.network.backbone)(self.config(Shape(tuple(range(self.depth)), self.width + 1)))
        grown = dict(wider.get_submodule(self.path)[0].named_modules())
        linear = [(name, each) for name, each in self.layers[0].named_modules() if isinstance(each, nn.Linear)]
        ups = [name for name, each in linear if each.out_features != grown[name].out_features]
        downs = [name for name, each in linear if each.in_features != grown[name].in_features]
        if not ups or len(downs) != 1:
            raise self._unknown("its layers do not have one feed-forward block each")
        return ups, downs[0]

    def _norms(self, calls: dict[nn.Module, Call]) -> tuple[str, str]:
        """In a layer that ends as `after(x + down(...))` with `x = before(...)`, those two norms; else empty names."""
        layer = self.layers[0]
        names = {each: name for name, each in layer.named_modules() if isinstance(each, nn.LayerNorm)}
        up, down = layer.get_submodule(self.ups[0]), layer.get_submodule(self.down)
        before = [name for each, name in names.items() if torch.equal(calls[each].output, calls[up].input)]
        after = [name for each, name in names.items() if torch.equal(calls[each].output, calls[layer].output)]
        if not after:
            return "", ""
        total = calls[layer.get_submodule(after[0])].input
        if not before or not torch.allclose(total, calls[up].input + calls[down].output, atol=1e-4):
            raise self._unknown("its feed-forward blocks are not residual")
        return before[0], after[0]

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
            self._width_key: shape.width,
            **{key: [values[index] for index in shape.layers] for key, values in lists.items() if values},
        }

    def config(self, shape: Shape) -> Any:
        config = copy.deepcopy(self.network.backbone.config)
        config.update(self.changes(shape))
        return config

    def narrowed(self, index: int, units: Tensor) -> nn.Module:
        """A copy of one layer, with only these feed-forward units."""
        layer = copy.deepcopy(self.layers[index])
        for name in self.ups:
            up: Any = layer.get_submodule(name)
            # A gated block may hold its gates and its values in one matrix.
            rows = torch.cat([units + first for first in range(0, up.out_features, self.width)])
            up.weight, up.out_features = nn.Parameter(up.weight[rows], False), len(rows)
            if up.bias is not None:
                up.bias = nn.Parameter(up.bias[rows], False)
        down: Any = layer.get_submodule(self.down)
        down.weight, down.in_features = nn.Parameter(down.weight[:, units].contiguous(), False), len(units)
        return layer

    def blank(self, shape: Shape) -> list[nn.Module]:
        """Layers of a shape, to be timed or to take saved weights."""
        units = torch.arange(shape.width, device=self.network.backbone.device)
        return [self.narrowed(index, units) for index in shape.layers]

    def assemble(self, shape: Shape, layers: Sequence[nn.Module]) -> Network:
        """The network with other layers. It shares its embeddings and its head with the original."""
        backbone = self.network.backbone
        memo: dict[int, Any] = {id(each): each for each in backbone.parameters()}
        memo[id(backbone.get_submodule(self.path))] = nn.ModuleList(layers)
        memo[id(backbone.config)] = self.config(shape)
        return replace(self.network, backbone=copy.deepcopy(backbone, memo))

    def sum_of(self, layer: nn.Module, calls: dict[nn.Module, Call]) -> Tensor:
        """The residual stream just after a layer's feed-forward block was added to it."""
        return calls[layer.get_submodule(self.norm_after)].input if self.norm_after else calls[layer].output

    def parts(self, layer: nn.Module) -> list[nn.Module]:
        """What to watch for `sum_of`, and the module out of the units."""
        return [layer, layer.get_submodule(self.down), layer.get_submodule(self.norm_after)]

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
