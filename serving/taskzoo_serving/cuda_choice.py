"""Choosing the fastest layout and precision that give a model's fp32 answers."""

import logging
from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch

from taskzoo import Floats, Network, Rows, TextEncoder, gate_texts
from taskzoo_serving.cuda_attention import UnfitError
from taskzoo_serving.cuda_layouts import Layout, Packed, Padded

log = logging.getLogger("taskzoo")
T = TypeVar("T")

TOLERANCE = 0.03
"""How far any output vector may be from fp32's, over the typical vector's length. As a cosine, about 0.9995."""

_PRECISIONS = {"fp16": torch.float16, "bf16": torch.bfloat16}
_PROBE_TEXTS = 12
_LONGEST_PROBE = 2048


def probe_rows(network: Network, encoder: TextEncoder) -> Rows:
    """Real text of mixed lengths and scripts, with one row long enough to meet a sliding window."""
    texts = gate_texts()
    room = min(encoder.max_length, _LONGEST_PROBE) - encoder.single.special_count
    chosen = [*texts[:: len(texts) // _PROBE_TEXTS], " ".join(texts)[: 8 * room]]
    rows = encoder.single.rows([each.ids[:room] for each in encoder.encode(chosen)])
    rows = rows.with_tokens(**{name: np.ones_like(rows.places) for name in network.extras})
    return rows.at(np.arange(1, len(rows.places), 13)) if network.axis == "position" else rows


def require_close(expected: Floats, actual: Floats) -> None:
    if not np.isfinite(actual).all():
        raise UnfitError("its numbers overflow")
    want, got = (each.reshape(len(each), -1).astype(np.float64) for each in (expected, actual))
    error = np.linalg.norm(got - want, axis=1).max() / max(np.linalg.norm(want) / len(want) ** 0.5, 1e-12)
    if not error <= TOLERANCE:
        raise UnfitError(f"its output is {error:.1%} away from fp32's")


def choose(network: Network, device: str, start: Callable[[Layout], T]) -> tuple[str, T | None]:
    """The name of the first way that `start` accepts, and what it made of it. None leaves fp32."""
    reasons: dict[str, list[str]] = {}
    name, started = "fp32", None
    for kind, precision in ((kind, precision) for kind in (Packed, Padded) for precision in _PRECISIONS):
        try:
            with torch.no_grad():
                started = start(kind(network, device, _PRECISIONS[precision]))
        except Exception as error:  # a model may raise anything at a layout that it was not written for
            log.debug("%s %s failed", kind.name, precision, exc_info=True)
            reasons.setdefault(reason(error), []).append(f"{kind.name} {precision}")
        else:
            name = f"{kind.name} {precision}"
            break
    if reasons:
        refused = "; ".join(f"not {' or '.join(names)}, since {why}" for why, names in reasons.items())
        log.warning("%s runs on the GPU as %s: %s.", type(network.backbone).__name__, name, refused)
    return name, started


def reason(error: Exception) -> str:
    cause = str(error).strip().partition("\n")[0]
    return cause if isinstance(error, UnfitError) else f"it raised {type(error).__name__} ({cause})"
