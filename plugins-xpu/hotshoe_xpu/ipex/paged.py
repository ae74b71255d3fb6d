"""The cache and the attention kernel, over `ipex.llm.modules.PagedAttention`.

IPEX takes a contiguous cache of K pages and another of V pages, and Hotshoe wants a block's K and
V side by side. So block `b` is pages `2b` and `2b + 1` of one array. IPEX is given that array for
K, the same array from its second page on for V, and doubled block numbers.

Optional arguments go by keyword, because their places differ between builds.
"""

import importlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hotshoe.spec import (
    Attention,
    AttentionKernel,
    CacheLayout,
    CacheNeed,
    Mirrored,
    Rows,
    Step,
    Target,
)

BLOCK_SIZE = 64
_NONE = -1


def _paged_attention() -> Any:
    return importlib.import_module("intel_extension_for_pytorch").llm.modules.PagedAttention


def _block_shape(need: CacheNeed, target: Target) -> tuple[int, ...]:
    if target.device.kind == "xpu":
        return 2, BLOCK_SIZE, need.num_kv_heads, need.head_size
    return 2, need.num_kv_heads, BLOCK_SIZE, need.head_size


def cache_layout(need: CacheNeed, target: Target) -> CacheLayout:
    block_bytes = math.prod(_block_shape(need, target)) * target.dtype.itemsize
    return CacheLayout("ipex", BLOCK_SIZE, block_bytes)


def _pages(cache: Tensor) -> tuple[Tensor, Tensor]:
    pages = cache.flatten(0, 1)
    return pages[:-1], pages[1:]


def _heads(rows: Tensor, head_size: int, dtype: torch.dtype) -> Tensor:
    return rows.to(dtype).contiguous().view(len(rows), -1, head_size)


class IpexCache:
    def __init__(self, need: CacheNeed, target: Target) -> None:
        self._need = need
        self._target = target
        ops = _paged_attention()
        on_xpu = target.device.kind == "xpu"
        self._store = ops.reshape_and_cache_flash if on_xpu else ops.reshape_and_cache

    def allocate(self, num_blocks: int, num_layers: int) -> Sequence[Tensor]:
        shape = (num_blocks, *_block_shape(self._need, self._target))
        return [self._target.device.reserve(shape, self._target.dtype) for _ in range(num_layers)]

    def write(self, cache: Tensor, key: Tensor, value: Tensor, step: Step) -> None:
        # IPEX skips no slot, so it sees only the live rows.
        if count := step.tokens.count:
            both = (_heads(rows[:count], cache.shape[-1], cache.dtype) for rows in (key, value))
            slots = step.slots.device[:count]
            self._store(*both, *_pages(cache), 2 * slots - slots % BLOCK_SIZE)

    def copy_blocks(
        self, cache: Tensor, sources: Mirrored, destinations: Mirrored, rows: Rows
    ) -> None:
        origins, ends = (blocks.device[: rows.count].long() for blocks in (sources, destinations))
        cache.index_copy_(0, ends, cache.index_select(0, origins))


def attention(need: Attention, target: Target) -> AttentionKernel:
    """One call serves prompts, their later chunks and decodes alike."""
    attend = _paged_attention().flash_attn_varlen_func
    options = {
        # It counts the keys before a token's own.
        "window_size_left": need.cache.window - 1 if need.cache.window else _NONE,
        "softcap": float(need.soft_cap or _NONE),
    }

    def kernel(out: Tensor, query: Tensor, cache: Tensor, step: Step) -> None:
        num_tokens, num_sequences = step.tokens.count, step.sequences.count
        if not num_tokens:
            return
        most_queries = int(np.diff(step.query_starts.host[: num_sequences + 1]).max())
        most_keys = int(step.context_lens.host[:num_sequences].max())
        lengths, page_tables = _keys_in_view(step, most_keys, need.cache.window)
        queries = _heads(query[:num_tokens], need.cache.head_size, target.dtype)
        attended = torch.empty_like(queries)
        attend(
            attended,
            queries,
            *_pages(cache),
            step.query_starts.device[: num_sequences + 1],
            functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0)),
            most_queries,
            most_keys,
            need.scale,
            True,
            page_tables,
            None,
            **options,
        )
        out[:num_tokens] = attended.flatten(1)

    return kernel


def _keys_in_view(step: Step, most_keys: int, window: int | None) -> tuple[Tensor, Tensor]:
    """Each sequence's length and table of pages, from the first block that its window reaches.

    IPEX may read entries that it does not need, so those past the end repeat the last.
    """
    count = step.sequences.count
    lengths = step.context_lens.device[:count, None]
    last_blocks = (lengths - 1) // BLOCK_SIZE
    columns = torch.arange(math.ceil(most_keys / BLOCK_SIZE), device=lengths.device)
    if window:
        first_positions = lengths - step.query_starts.device[: count + 1, None].diff(dim=0)
        unseen = (first_positions + 1 - window).clamp(min=0) // BLOCK_SIZE
        columns, lengths = columns + unseen, lengths - unseen * BLOCK_SIZE
    blocks = step.block_tables.device[:count].gather(1, columns.minimum(last_blocks))
    return lengths[:, 0], 2 * blocks
