"""The KV cache, in the plain layout, which other plugins' attention can read too."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hotshoe.spec import CacheLayout, CacheNeed, Mirrored, Rows, Step
from hotshoe_triton.backend import Backend, ceil_div, power_of_two, strided
from hotshoe_triton.kernels.cache import copy_blocks, write_cache
from hotshoe_triton.ops.rowwise import BLOCK

_BLOCK_SIZE = 16
_SMALLEST_PRODUCT = 16


class PlainCache:
    def __init__(self, need: CacheNeed, backend: Backend) -> None:
        self._need = need
        self._backend = backend
        self._dtype = torch.uint8 if need.quantization else backend.dtype
        pitch = 4 * ceil_div(need.head_size, 4) + 4 if need.quantization else need.head_size
        self._block_shape = (2, _BLOCK_SIZE, need.num_kv_heads, pitch)
        block_bytes = math.prod(self._block_shape) * self._dtype.itemsize
        self.layout = CacheLayout(CacheLayout.PLAIN, _BLOCK_SIZE, block_bytes)
        self.constants: dict[str, Any] = {
            "KV_HEADS": need.num_kv_heads,
            "HEAD_SIZE": need.head_size,
            "PITCH": pitch,
            "BLOCK_SIZE": _BLOCK_SIZE,
            "QUANTIZATION": need.quantization,
            "BLOCK_HEAD": max(power_of_two(need.head_size), _SMALLEST_PRODUCT),
        }

    def allocate(self, num_blocks: int, num_layers: int) -> Sequence[Tensor]:
        # Not one tensor for all layers: an Arc A-series GPU refuses any of 4 GiB or more.
        shape = (num_blocks, *self._block_shape)
        return [self._backend.gpu.reserve(shape, self._dtype) for _ in range(num_layers)]

    def write(self, cache: Tensor, key: Tensor, value: Tensor, step: Step) -> None:
        block_heads = ceil_div(BLOCK, self.constants["BLOCK_HEAD"])
        self._backend.launch(
            write_cache,
            (step.tokens.extent, ceil_div(self._need.num_kv_heads, block_heads)),
            cache=cache,
            **strided(key=key, value=value),
            count=step.tokens.device,
            slots=step.slots.device,
            BLOCK_HEADS=block_heads,
            **self.constants,
        )

    def copy_blocks(
        self, cache: Tensor, sources: Mirrored, destinations: Mirrored, rows: Rows
    ) -> None:
        width = self.layout.block_bytes // 4
        self._backend.launch(
            copy_blocks,
            (rows.extent, ceil_div(width, BLOCK)),
            cache=cache.flatten(1).view(torch.int32),
            count=rows.device,
            sources=sources.device,
            destinations=destinations.device,
            width=width,
            BLOCK=BLOCK,
        )
