"""Measures what each product reads, and how much an error in it would move the network's output."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from taskzoo import Batch, Engine, Floats, Ints, Network, Rows, TargetRequest, assemble, equal_length_batches
from taskzoo.forward import Forward
from taskzoo_export.passes import Product

SAMPLE_TOKENS = 1024
_MAX_BATCH_TOKENS = 512


class Statistics:
    """Of one dense layer. Importance is the squared gradient of a random projection of the network's output."""

    def __init__(self) -> None:
        self.low = torch.tensor(torch.inf)
        self.high = torch.tensor(-torch.inf)
        self.input_importance = torch.tensor(0.0)
        self.output_importance = torch.tensor(0.0)
        self.sample = torch.empty(0)
        """(tokens, inputs), drawn in proportion to each token's importance."""
        self._keys = torch.empty(0)
        self._pending: list[tuple[Tensor, Tensor]] = []
        self._random = torch.Generator().manual_seed(0)

    def watch_input(self, x: Tensor, gradient: Tensor) -> None:
        x, importance = x.flatten(0, -2), gradient.flatten(0, -2).square()
        self.low, self.high = torch.minimum(self.low, x.amin(0)), torch.maximum(self.high, x.amax(0))
        self.input_importance = self.input_importance + importance.sum(0)
        # Weighted reservoir sampling: the largest keys are kept.
        keys = importance.sum(1) / torch.empty(len(x)).exponential_(generator=self._random)
        self._pending.append((x, keys))
        if sum(len(keys) for _, keys in self._pending) > SAMPLE_TOKENS:
            self.settle()

    def watch_output(self, gradient: Tensor) -> None:
        self.output_importance = self.output_importance + gradient.flatten(0, -2).square().sum(0)

    def settle(self) -> None:
        keys = torch.cat([self._keys, *(keys for _, keys in self._pending)])
        self._keys, kept = keys.topk(min(SAMPLE_TOKENS // 2, int(keys.count_nonzero())))
        self.sample = torch.cat([self.sample, *(x for x, _ in self._pending)])[kept]
        self._pending = []


def measure(network: Network, modules: Iterable[str], calibrate: Callable[[Engine], object]) -> dict[str, Statistics]:
    """Statistics for each named module of `Forward` that is a dense layer and that the calibration reaches."""
    engine = _WatchingEngine(network)
    layers = dict(engine.forward.named_modules(remove_duplicate=False))
    statistics = {name: Statistics() for name in modules if hasattr(layers.get(name), "weight")}
    trainable = [parameter for parameter in engine.forward.parameters() if parameter.requires_grad]
    handles = []
    try:
        engine.forward.requires_grad_(False)
        for name, each in statistics.items():
            handles.append(layers[name].register_forward_pre_hook(partial(_before, each)))
            handles.append(layers[name].register_forward_hook(partial(_after, each)))
        calibrate(engine)
    finally:
        for handle in handles:
            handle.remove()
        for parameter in trainable:
            parameter.requires_grad_(True)
    for each in statistics.values():
        each.settle()
    return {name: each for name, each in statistics.items() if len(each.sample)}


def measure_products(request: TargetRequest, products: Sequence[Product]) -> list[list[Statistics]]:
    """For each product, the statistics of those of its modules that the calibration reaches."""
    found = measure(request.network, [name for product in products for name in product.modules], request.calibrate)
    return [[found[name] for name in product.modules if name in found] for product in products]


def _before(statistics: Statistics, _: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    # A view of its own gets only the gradient that passes through this layer.
    x = inputs[0].view_as(inputs[0]) if inputs[0].requires_grad else inputs[0].detach().requires_grad_()
    x.register_hook(partial(statistics.watch_input, x.detach()))
    return (x, *inputs[1:])


def _after(statistics: Statistics, _: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    output.register_hook(statistics.watch_output)


class _WatchingEngine:
    def __init__(self, network: Network) -> None:
        self._network = network
        self._random = torch.Generator().manual_seed(0)
        self.forward = Forward(network)

    def run(self, rows: Rows) -> Floats:
        axis = self._network.axis
        return assemble(rows, axis, map(self._run, equal_length_batches(rows, axis, _MAX_BATCH_TOKENS)))

    def _run(self, batch: Batch) -> tuple[Ints, Floats]:
        with torch.enable_grad():
            output = self.forward(*(torch.from_numpy(batch.feed[name]) for name in self._network.inputs))
            if output.requires_grad:
                output.backward(torch.randn(output.shape, generator=self._random))
        return batch.destination, output.detach().numpy()
