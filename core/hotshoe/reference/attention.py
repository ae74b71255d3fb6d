"""A plain KV cache, and attention over it one sequence at a time."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from hotshoe.spec import Attention, CacheLayout, CacheNeed, Mirrored, Rows, Step, Target

BLOCK_SIZE = 16
_QUANTIZED = {"int8": (torch.int8, 127), "fp8": (torch.float8_e4m3fn, 448)}


class PlainCache:
    def __init__(self, need: CacheNeed, target: Target) -> None:
        self._target = target
        self._need = need
        self._dtype = torch.uint8 if need.quantization else target.dtype
        width = 4 * math.ceil(need.head_size / 4) + 4 if need.quantization else need.head_size
        self._block_shape = (2, BLOCK_SIZE, need.num_kv_heads, width)
        block_bytes = math.prod(self._block_shape) * self._dtype.itemsize
        self.layout = CacheLayout(CacheLayout.PLAIN, BLOCK_SIZE, block_bytes)

    def allocate(self, num_blocks: int, num_layers: int) -> Sequence[Tensor]:
        # A tensor a layer: some GPUs refuse one of 4 GiB.
        shape = (num_blocks, *self._block_shape)
        return [self._target.device.reserve(shape, self._dtype) for _ in range(num_layers)]

    def write(self, cache: Tensor, key: Tensor, value: Tensor, step: Step) -> None:
        count, need = step.tokens.count, self._need
        slots = step.slots.device[:count].long()
        both = torch.stack([key[:count], value[:count]], dim=1)
        heads = both.unflatten(2, (need.num_kv_heads, need.head_size))
        cache[slots // BLOCK_SIZE, :, slots % BLOCK_SIZE] = _encode(need, heads).to(cache.dtype)

    def copy_blocks(
        self, cache: Tensor, sources: Mirrored, destinations: Mirrored, rows: Rows
    ) -> None:
        cache[destinations.device[: rows.count].long()] = cache[sources.device[: rows.count].long()]


def _encode(need: CacheNeed, heads: Tensor) -> Tensor:
    if not need.quantization:
        return heads
    dtype, largest = _QUANTIZED[need.quantization]
    scales = (heads.float().abs().amax(-1, keepdim=True) / largest).clamp(min=1e-30)
    scaled = functional.pad(heads / scales, (0, -need.head_size % 4))
    codes = (scaled if dtype.is_floating_point else scaled.round()).to(dtype)
    return torch.cat([codes.view(torch.uint8), scales.view(torch.uint8)], dim=-1)


def _decode(need: CacheNeed, stored: Tensor) -> Tensor:
    if not need.quantization:
        return stored.float()
    codes = stored[..., : need.head_size].view(_QUANTIZED[need.quantization][0])
    return codes.float() * stored.view(torch.float32)[..., -1:]


def attend(need: Attention, out: Tensor, query: Tensor, cache: Tensor, step: Step) -> None:
    block_size = cache.shape[2]
    for sequence in range(step.sequences.count):
        start, end = step.query_starts.host[sequence : sequence + 2].tolist()
        length = int(step.context_lens.host[sequence])
        table = step.block_tables.device[sequence, : math.ceil(length / block_size)]
        if need.cache.window:
            # Entries before the window name no block. Positions count from the first that does.
            unseen = max(length - (end - start) + 1 - need.cache.window, 0) // block_size
            table, length = table[unseen:], length - unseen * block_size
        blocks = cache[table.long()]
        # Each is [1, KV heads, length, head size].
        stored = _decode(need.cache, blocks).permute(1, 3, 0, 2, 4)
        keys, values = stored.flatten(2, 3)[:, :, :length].chunk(2)
        queries = query[start:end].float().unflatten(1, (need.num_heads, -1)).transpose(0, 1)
        first_position = length - (end - start)
        visible = query.new_ones((end - start, length), dtype=torch.bool)
        if not need.bidirectional:
            visible = visible.tril(first_position)
        if need.cache.window:
            visible = visible.triu(first_position - need.cache.window + 1)
        if need.soft_cap or need.alibi_slopes:
            attended = _attend_with_adjusted_scores(need, queries, keys[0], values[0], visible)
        else:
            attended = functional.scaled_dot_product_attention(
                queries[None], keys, values, visible, scale=need.scale, enable_gqa=True
            )[0]
        out[start:end] = attended.transpose(0, 1).flatten(1)


def _attend_with_adjusted_scores(
    need: Attention, queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor
) -> Tensor:
    num_queries, length = visible.shape
    by_kv_head = queries.reshape(len(keys), -1, need.cache.head_size)
    scores = (by_kv_head @ keys.mT * need.scale).view(need.num_heads, num_queries, length)
    if need.soft_cap:
        scores = need.soft_cap * (scores / need.soft_cap).tanh()
    if need.alibi_slopes:
        positions = scores.new_ones(length).cumsum(0)
        distances = positions - positions[length - num_queries :, None]
        scores += scores.new_tensor(need.alibi_slopes)[:, None, None] * distances
    weights = scores.masked_fill(~visible, -math.inf).softmax(2)
    return (weights.view(len(keys), -1, length) @ values).view(queries.shape)
