"""Linear layers and embeddings."""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from hotshoe.spec import (
    Embedding,
    Gate,
    Gather,
    IntegerWeight,
    Linear,
    Mirrored,
    Projection,
    RmsNorm,
    RowKernel,
    Rows,
    Weight,
)
from hotshoe_triton.backend import Backend, ceil_div, strided
from hotshoe_triton.kernels.projection import project
from hotshoe_triton.ops.matrices import KINDS, Matrix, signature, stack_rows, upload_matrix
from hotshoe_triton.ops.rowwise import gather_rows, rms_norm
from hotshoe_triton.tiles import FLOAT32_DENSE, FLOAT32_QUANTIZED, ProductTile

_FUSED_NORM_ROWS = 16
"""Every program of a product norms the same rows, which is cheaper than a launch only for few."""
_FEWEST_STEPS = 2


def objection(need: Linear | Projection | Embedding) -> str | None:
    linear = need.linear if isinstance(need, Projection) else need
    weights = linear.weights if isinstance(linear, Linear) else (linear.weight,)
    for weight in weights:
        if type(weight) not in KINDS:
            return f"has no {weight.describe()} kernel"
        if isinstance(weight, IntegerWeight):
            zeros = torch.as_tensor(weight.zero)
            if not 0 <= int(zeros.min()) <= int(zeros.max()) <= 1 << weight.codes.bits:
                return "takes only zeros from 0 to 2 ** bits"
    if not isinstance(need, Projection):
        return None
    if not (isinstance(need.norm, RmsNorm | None) and isinstance(need.gate, Gate | None)):
        return "fuses only an RMS norm and a gate"
    if need.gate and len(_runs(weights)) > 1:
        return "fuses a gate only when its two weights have one layout"
    return None


def projection(need: Projection, backend: Backend) -> RowKernel:
    runs = _runs(need.linear.weights)
    if len(runs) == 1:
        return Product(need, backend)
    products: list[tuple[Product, slice]] = []
    start, bias = 0, need.linear.bias
    for run in runs:
        outputs = slice(start, start := start + sum(weight.shape[0] for weight in run))
        linear = Linear(run, None if bias is None else bias[outputs])
        part = Projection(linear, need.norm, accumulate=need.accumulate)
        products.append((Product(part, backend), outputs))

    def kernel(out: Tensor, x: Tensor, rows: Rows) -> None:
        for product, outputs in products:
            product(out[:, outputs], x, rows)

    return kernel


class EmbeddingTable:
    """Lookups read the output head's matrix, so a tied one is in memory once."""

    def __init__(self, need: Embedding, backend: Backend) -> None:
        self.project = Product(Projection(Linear((need.weight,))), backend)
        self._backend = backend
        self._gather = gather_rows(Gather(), backend)

    def lookup(self, out: Tensor, token_ids: Mirrored, rows: Rows) -> None:
        matrix = self.project.matrix
        if matrix.dense is None:
            matrix.expand_rows(self._backend, out[: rows.extent], token_ids.device, rows.device)
        else:
            self._gather(out, matrix.dense, token_ids, rows)


class Product:
    """A projection whose weights have one layout."""

    def __init__(self, need: Projection, backend: Backend, matrix: Matrix | None = None) -> None:
        assert isinstance(need.norm, RmsNorm | None) and isinstance(need.gate, Gate | None)
        linear, gated = need.linear, need.gate is not None
        self.matrix = matrix = matrix or upload_matrix(linear.weights, backend, gated=gated)
        self._backend = backend
        self._prepare = None
        if need.norm or matrix.order is not None:
            self._prepare = rms_norm(need.norm, backend, matrix.order)

        self.bias = None
        if linear.bias is not None:
            parts = linear.bias.split_with_sizes([weight.shape[0] for weight in linear.weights])
            stacked = stack_rows(parts, gated=gated)
            self.bias = backend.floats(
                torch.nn.functional.pad(stacked, (0, matrix.height - len(stacked)))
            )

        if matrix.dense is None:
            wide = backend.dtype == torch.float32
            self._tiles = FLOAT32_QUANTIZED if wide else backend.tiles.quantized
        else:
            wide = backend.dtype == torch.float32 or matrix.dense.dtype != backend.dtype
            self._tiles = FLOAT32_DENSE if wide else backend.tiles.dense
        splitting = [tile for tile in self._tiles.values() if tile.max_splits > 1]
        self._arguments: dict[str, Any] = matrix.arguments | {
            "num_outputs": need.num_outputs,
            "num_inputs": matrix.num_inputs,
            "bias": self.bias,
            "parts": backend.parts(
                max(self._room(tile) * (tile.outputs + 1) * tile.rows for tile in splitting)
            ),
            "counters": backend.counters(max(map(self._room, splitting))),
            "ACTIVATION": need.gate.activation if need.gate else None,
            "ACCUMULATE": need.accumulate,
        }

        self._norm = None
        if need.norm and matrix.order is None:
            # Gains of at most 1 cannot overflow an input that has not been divided yet.
            scale = 2.0 ** math.frexp(need.norm.weight.abs().max())[1]
            gains = backend.gpu.upload((need.norm.weight.float() / scale).to(backend.dtype))
            self._norm = {"gains": gains, "gain_scale": scale, "eps": float(need.norm.eps)}

    def __call__(self, out: Tensor, x: Tensor, rows: Rows) -> None:
        if not (extent := rows.extent):
            return
        tile = self.tile_for(extent)
        norm = self._norm if extent <= _FUSED_NORM_ROWS else None
        if self._prepare and not norm:
            area = self._backend.gpu.scratch.take("inputs", x.numel(), x.dtype)
            prepared = area[: x.numel()].view(x.shape)
            self._prepare(prepared, x, rows)
            x = prepared
        self.launch(out, x, rows.device, tile, ceil_div(extent, tile.rows), norm or {})

    def tile_for(self, rows: int) -> ProductTile:
        return self._tiles[next((most for most in self._tiles if rows <= most), max(self._tiles))]

    def launch(
        self,
        out: Tensor,
        x: Tensor,
        count: Tensor,
        tile: ProductTile,
        num_row_tiles: int,
        extras: dict[str, Any],
    ) -> None:
        num_tiles = num_row_tiles * ceil_div(self.matrix.height, tile.outputs)
        num_steps = ceil_div(self.matrix.num_inputs, tile.inputs)
        num_splits = min(tile.max_splits, self._room(tile) // num_tiles, num_steps // _FEWEST_STEPS)
        self._backend.launch(
            project,
            (num_tiles, max(num_splits, 1)),
            **strided(out=out, x=x),
            count=count,
            **dict.fromkeys(("gains", "gain_scale", "eps", "stack_units", "EXPERTS")) | extras,
            **self._arguments | self._span(tile),
            MAX_SPLITS=tile.max_splits,
            BLOCK_ROWS=tile.rows,
            BLOCK_OUTPUTS=tile.outputs,
            BLOCK_INPUTS=tile.inputs,
            num_warps=tile.num_warps,
            num_stages=tile.num_stages,
        )

    def _span(self, tile: ProductTile) -> dict[str, int]:
        """Triton prefetches a load only if each thread has 4 bytes of it, and zeros are bytes."""
        span, num_threads = self._arguments["SPAN"], 32 * tile.num_warps
        return {"SPAN": span and min(span, tile.outputs * tile.inputs // (4 * num_threads))}

    def _room(self, tile: ProductTile) -> int:
        """How many programs fill the GPU."""
        return tile.residents * self._backend.gpu.architecture.num_multiprocessors


def _runs(weights: Sequence[Weight]) -> list[tuple[Weight, ...]]:
    """Neighbouring weights that can be one matrix."""
    return [tuple(run) for _, run in groupby(weights, signature)]
