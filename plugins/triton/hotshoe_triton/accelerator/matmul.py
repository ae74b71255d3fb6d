"""PyTorch's matmul (cuBLAS or oneDNN) for many rows, on the weights that a Triton kernel holds."""

from typing import Any

import torch
from torch import Tensor

from hotshoe.spec import DenseWeight, Float8Weight, Gate, Projection, RmsNorm, Rows, Target, Weight
from hotshoe_triton.accelerator.kernels import finish, round_to_float8
from hotshoe_triton.backend import Backend, ceil_div, power_of_two, strided
from hotshoe_triton.ops import linear
from hotshoe_triton.ops.matrices import signature
from hotshoe_triton.ops.rowwise import BLOCK, rms_norm

FEW_DENSE_ROWS = 64
"""Up to here a product waits for its weights, and the Triton kernel needs fewer launches."""
FEW_QUANTIZED_ROWS = 1024
"""Past here, expanding the weights once costs less than expanding them in every tile."""


def objection(need: Projection, target: Target) -> str | None:
    """Of a need that the Triton kernel takes."""
    first, *others = need.linear.weights
    if any(signature(weight) != signature(first) for weight in others):
        return "multiplies weights of only one layout at a time"
    if isinstance(first, DenseWeight) and first.tensor.dtype != target.dtype:
        return f"would have to round {first.tensor.dtype} weights to {target.dtype}"
    return None


def can_scale(weight: Weight, target: Target) -> bool:
    """Whether PyTorch's scaled matmul takes this weight, on a GPU that has FP8 arithmetic."""
    return (
        isinstance(weight, Float8Weight)
        and weight.scales.group_size >= weight.shape[1]
        and weight.scales.multipliers is None
        and weight.shape[1] % 16 == 0
        and target.dtype == torch.bfloat16
    )


class Product:
    """`few_rows` is the Triton kernel for `need`. With `scaled`, inputs are rounded to FP8."""

    def __init__(
        self, need: Projection, backend: Backend, few_rows: linear.Product, scaled: bool
    ) -> None:
        self._few_rows = few_rows
        self._backend = backend
        self._matrix, self._bias = few_rows.matrix, few_rows.bias
        self._norm = rms_norm(need.norm, backend) if isinstance(need.norm, RmsNorm) else None
        self._activation = need.gate.activation if isinstance(need.gate, Gate) else None
        self._accumulate = need.accumulate

        self._most_few = FEW_DENSE_ROWS
        if self._matrix.dense is None:
            self._most_few = FEW_QUANTIZED_ROWS
            height = torch.tensor([self._matrix.height], dtype=torch.int32)
            every_row = torch.arange(self._matrix.height, dtype=torch.int32)
            self._every_row = backend.gpu.upload(every_row), backend.gpu.upload(height)
        self._scales = self._matrix.arguments["scales"].float() if scaled else None

    def __call__(self, out: Tensor, x: Tensor, rows: Rows, /) -> None:
        if (extent := rows.extent) > self._most_few:
            try:
                self._many_rows(out[:extent], x[:extent], rows)
                return
            except torch.OutOfMemoryError:
                pass  # Nothing is written yet, and the Triton kernel needs less room.
        self._few_rows(out, x, rows)

    def _many_rows(self, out: Tensor, x: Tensor, rows: Rows) -> None:
        if self._norm:
            self._norm(normed := x.new_empty(x.shape), x, rows)
            x = normed
        if self._scales is not None:
            self._finish(out, self._scaled_product(x, self._scales))
            return
        weights = self._expanded(x) if self._matrix.dense is None else self._matrix.dense
        if self._activation or self._bias is not None:
            self._finish(out, x @ weights.T)
        elif self._accumulate:
            out.addmm_(x, weights[: out.shape[1]].T)
        else:
            torch.mm(x, weights[: out.shape[1]].T, out=out)

    def _scaled_product(self, x: Tensor, scales: Tensor) -> Tensor:
        rounded = x.new_empty(x.shape, dtype=torch.float8_e4m3fn)
        row_scales = scales.new_empty((len(x), 1))
        self._backend.launch(
            round_to_float8,
            (len(x),),
            out=rounded,
            scales=row_scales,
            **strided(x=x),
            width=x.shape[1],
            BLOCK=power_of_two(x.shape[1]),
            num_warps=8,
        )
        codes = self._expanded(rounded, scales=torch.ones_like(scales))
        return torch._scaled_mm(rounded, codes.T, row_scales, scales, out_dtype=x.dtype)

    def _expanded(self, like: Tensor, **changed: Any) -> Tensor:
        """Row-major weights, with their padding, for the length of one product."""
        matrix = self._matrix
        weights = like.new_empty((matrix.height, matrix.num_inputs))
        matrix.expand_rows(self._backend, weights, *self._every_row, **changed)
        return weights

    def _finish(self, out: Tensor, product: Tensor) -> None:
        self._backend.launch(
            finish,
            (len(out), ceil_div(out.shape[1], BLOCK)),
            **strided(out=out, product=product),
            width=out.shape[1],
            bias=self._bias,
            ACTIVATION=self._activation,
            ACCUMULATE=self._accumulate,
            BLOCK=BLOCK,
        )
