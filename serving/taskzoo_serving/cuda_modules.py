"""Changes to a model's modules that hold for any architecture: copying, merging products and compiling."""

import copy
from collections.abc import Callable
from typing import Any, TypeVar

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


def merge_products(backbone: nn.Module, run: Callable[[], object]) -> None:
    """Merge linear layers that `run` calls in a row on one tensor, as with queries, keys and values."""
    names = {module: name for name, module in backbone.named_modules() if type(module) is nn.Linear}
    calls: list[tuple[Tensor, list[nn.Linear]]] = []

    def note(module: nn.Linear, inputs: tuple[Tensor, ...]) -> None:
        if not calls or calls[-1][0] is not inputs[0]:
            calls.append((inputs[0], []))
        calls[-1][1].append(module)

    hooks = [module.register_forward_pre_hook(note) for module in names]
    run()
    for hook in hooks:
        hook.remove()
    groups = {tuple(group) for _, group in calls}
    members = [module for group in groups for module in group]
    for group in groups:
        if len(group) > 1 and all(members.count(module) == 1 for module in group):
            product, waiting = _joined(group), list[Tensor]()
            for module in group:
                share = _Share(product if module is group[0] else None, [x.out_features for x in group], waiting)
                backbone.set_submodule(names[module], share)


def _joined(group: tuple[nn.Linear, ...]) -> nn.Linear:
    weight = torch.cat([each.weight for each in group])
    biased = any(each.bias is not None for each in group)
    joined = nn.Linear(weight.shape[1], weight.shape[0], biased, device="meta")
    joined.weight = nn.Parameter(weight, False)
    if biased:
        biases = [weight.new_zeros(each.out_features) if each.bias is None else each.bias for each in group]
        joined.bias = nn.Parameter(torch.cat(biases), False)
    return joined


def compile_layers(module: nn.Module) -> None:
    """Compile each repeated layer by itself. They share one compilation, so depth adds nothing to the wait."""
    for child in module.children():
        if isinstance(module, nn.ModuleList):
            child.forward = torch.compile(child.forward, dynamic=True)
        else:
            compile_layers(child)
