"""Attention over packed rows, as one Triton kernel. Importing this needs Triton.

Flash attention's variable-length kernel gives every row a tile of 128 tokens, which is mostly waste for sentences,
and its grid depends on the number of rows and on the longest. Here a tile spans as many rows as fit, and the grid
depends on the token count alone, so one CUDA graph serves every batch of that size.
"""

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

_TILE: dict[str, Any] = {"queries": 64, "keys": 64, "num_warps": 4, "num_stages": 2}


def attend(query: Tensor, key: Tensor, value: Tensor, spans: Tensor, scale: float, back: int, ahead: int) -> Tensor:
    """See `cuda_attention.packed_attention`."""
    tokens, heads, size = query.shape
    query, key, value = (each if each.stride(2) == 1 else each.contiguous() for each in (query, key, value))
    output = query.new_empty(query.shape)
    _attend[heads, triton.cdiv(tokens, _TILE["queries"])](
        *(query, key, value, output, spans[0], spans[1], tokens),
        *(stride for each in (query, key, value) for stride in each.stride()[:2]),
        scale * math.log2(math.e),
        heads=heads,
        group=heads // key.shape[1],
        size=size,
        padded_size=max(16, triton.next_power_of_2(size)),
        back=back,
        ahead=ahead,
        **_TILE,
    )
    return output


@triton.jit(do_not_specialize=["tokens"])  # type: ignore[untyped-decorator]
def _attend(  # type: ignore[no-untyped-def]
    query, key, value, output, firsts, ends, tokens,
    query_token, query_head, key_token, key_head, value_token, value_head, scale,
    heads: tl.constexpr, group: tl.constexpr, size: tl.constexpr, padded_size: tl.constexpr,
    back: tl.constexpr, ahead: tl.constexpr, queries: tl.constexpr, keys: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(0).to(tl.int64)
    tile = tl.program_id(1) * queries + tl.arange(0, queries)
    own = tl.minimum(tile, tokens - 1)
    first = tl.load(firsts + own).to(tl.int32)
    end = tl.load(ends + own).to(tl.int32)
    if back >= 0:
        first = tl.maximum(first, own - back)
    if ahead >= 0:
        end = tl.minimum(end, own + ahead + 1)
    feature = tl.arange(0, padded_size)[None, :]
    real = feature < size
    q = tl.load(query + own[:, None].to(tl.int64) * query_token + head * query_head + feature, real, 0.0)

    # A running softmax. Its maximum starts finite, since a tile of keys may hold none of a query's own row.
    top = tl.full([queries], -1e30, tl.float32)
    total = tl.zeros([queries], tl.float32)
    mixed = tl.zeros([queries, padded_size], tl.float32)
    stop = tl.max(end)
    for start in range(tl.min(first), stop, keys):
        other = start + tl.arange(0, keys)
        present = (other[:, None] < stop) & real
        wide = other[:, None].to(tl.int64)
        k = tl.load(key + wide * key_token + head // group * key_head + feature, present, 0.0)
        v = tl.load(value + wide * value_token + head // group * value_head + feature, present, 0.0)
        seen = (other[None, :] >= first[:, None]) & (other[None, :] < end[:, None])
        scores = tl.where(seen, tl.dot(q, tl.trans(k)) * scale, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights = tl.exp2(scores - new_top[:, None])
        shrink = tl.exp2(top - new_top)
        total = total * shrink + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(v.dtype), v, mixed * shrink[:, None])
        top = new_top
    place = (tile[:, None].to(tl.int64) * heads + head) * size + feature
    tl.store(output + place, (mixed / total[:, None]).to(q.dtype), (tile[:, None] < tokens) & real)
