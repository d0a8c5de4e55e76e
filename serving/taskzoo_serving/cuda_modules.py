"""Changes to a model's modules that hold for any architecture: copying, fusing and compiling."""

import copy
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

M = TypeVar("M", bound=nn.Module)


def copied(module: M, device: str, dtype: torch.dtype = torch.float32) -> M:
    """A copy for inference. The original stays as it is, since the task's reference shares it.

    Only saved tensors change type. Computed buffers, such as rotary frequencies, need their fp32.
    """
    replacements: dict[int, Any] = {}
    for tensor in module.state_dict(keep_vars=True).values():
        if id(tensor) not in replacements:
            moved = tensor.detach().to(device, copy=True).to(dtype if tensor.is_floating_point() else tensor.dtype)
            replacements[id(tensor)] = nn.Parameter(moved, False) if isinstance(tensor, nn.Parameter) else moved
    return copy.deepcopy(module, replacements).to(device).eval()


class _Share(nn.Module):
    """One of several linear layers that run as a single product. The first computes it for them all."""

    def __init__(self, product: nn.Linear | None, sizes: list[int], waiting: list[Tensor]) -> None:
        super().__init__()
        self.product, self._sizes, self._waiting = product, sizes, waiting

    def forward(self, inputs: Tensor) -> Tensor:
        if self.product is not None:
            self._waiting.clear()
            self._waiting.extend(self.product(inputs).split(self._sizes, -1))
        return self._waiting.pop(0)


class _GeluProduct(nn.Module):
    """A linear layer and the GELU after it, in one kernel. cuBLAS uses the tanh form, which is within 0.0005."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.linear = linear

    def forward(self, inputs: Tensor) -> Tensor:
        output: Tensor = _gelu_product(inputs.flatten(0, -2), self.linear.weight, self.linear.bias)
        return output.view(*inputs.shape[:-1], -1)


# An operator of its own, so that the compiler does not take it apart again.
@torch.library.custom_op("taskzoo::gelu_product", mutates_args=())
def _gelu_product(inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return torch._addmm_activation(bias, inputs, weight.T, use_gelu=True)


@_gelu_product.register_fake
def _shape(inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return inputs.new_empty(inputs.shape[0], weight.shape[0])


class _Call(NamedTuple):
    module: Any
    input: Any
    output: Any


def fuse(backbone: nn.Module, run: Callable[[], object]) -> None:
    """Watch which modules `run` calls on which tensors, and join those that can share a kernel."""
    names = {module: name for name, module in backbone.named_modules() if not list(module.children())}
    calls: list[_Call] = []

    def note(module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        calls.append(_Call(module, inputs[0] if inputs else None, output))

    hooks = [module.register_forward_hook(note) for module in names]
    run()
    for hook in hooks:
        hook.remove()
    runs: list[list[_Call]] = []
    for call in calls:
        if runs and (_is_sibling(runs[-1][-1], call) or (len(runs[-1]) == 1 and _is_gelu_of(runs[-1][0], call))):
            runs[-1].append(call)
        else:
            runs.append([call])
    groups = {tuple(call.module for call in each) for each in runs}
    uses = Counter(module for group in groups for module in group)
    for group in groups:
        # A module that is also called in other company must stay as it is.
        if len(group) > 1 and all(uses[module] == 1 for module in group):
            for module, replacement in zip(group, _fused(group), strict=True):
                backbone.set_submodule(names[module], replacement.eval())


def _is_sibling(before: _Call, call: _Call) -> bool:
    """As with queries, keys and values."""
    return type(before.module) is type(call.module) is nn.Linear and before.input is call.input


def _is_gelu_of(before: _Call, call: _Call) -> bool:
    if type(before.module) is not nn.Linear or before.module.bias is None or before.output is not call.input:
        return False
    if call.module.state_dict():
        return False
    # Known by what it computes, since transformers has several classes for it.
    values = torch.linspace(-6, 6, call.input.numel(), device=call.input.device).view(call.input.shape)
    computed = call.module(values.clone())
    return computed.shape == values.shape and torch.allclose(computed, nn.functional.gelu(values), rtol=0, atol=1e-3)


def _fused(group: tuple[Any, ...]) -> list[nn.Module]:
    if type(group[1]) is not nn.Linear:
        return [_GeluProduct(group[0]), nn.Identity()]
    sizes, waiting = [each.out_features for each in group], list[Tensor]()
    return [_Share(_joined(group) if each is group[0] else None, sizes, waiting) for each in group]


def _joined(group: tuple[nn.Linear, ...]) -> nn.Linear:
    weight = torch.cat([each.weight for each in group])
    biased = any(each.bias is not None for each in group)
    joined = nn.Linear(weight.shape[1], weight.shape[0], biased, device="meta")
    joined.weight = nn.Parameter(weight, False)
    if biased:
        biases: list[Tensor] = [
            weight.new_zeros(each.out_features) if each.bias is None else each.bias for each in group
        ]
        joined.bias = nn.Parameter(torch.cat(biases), False)
    return joined


def compile_layers(module: nn.Module) -> None:
    """Compile each repeated layer by itself. They share one compilation, so depth adds nothing to the wait."""
    for child in module.children():
        if isinstance(module, nn.ModuleList):
            child.forward = torch.compile(child.forward, dynamic=True)
        else:
            compile_layers(child)
