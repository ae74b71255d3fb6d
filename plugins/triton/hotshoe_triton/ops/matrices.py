"""Weights on the device, as the kernels read them.

Dense weights are row-major. Quantized ones keep their number of bits: codes are cut into planes of
1, 2, 4 or 8 bits, least significant first, and stored as int32 [slabs, planes, rows, words]. Each
half of a word holds `16 / bits` fields, and column `(field * words + word) * 2 + half` of a slab
is the one in that place. Scales, multipliers and zeros are [groups, rows], in their stored types.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hotshoe.spec import (
    CodebookWeight,
    DenseWeight,
    Float8Weight,
    IntegerWeight,
    QuantizedWeight,
    Scales,
    Weight,
)
from hotshoe_triton.backend import Backend, ceil_div, strided
from hotshoe_triton.kernels import projection, slabs

KINDS = {
    DenseWeight: "dense",
    IntegerWeight: "integer",
    CodebookWeight: "codebook",
    Float8Weight: "float8",
}

_Upload = Callable[[Tensor], Tensor]

_SLAB: int = slabs.SLAB.value
_GATE_RUN: int = projection.GATE_RUN.value
_TALLEST_TILE = 128
_WIDEST_SPAN = 32
_WHOLE_ROW = 1 << 30
_CODES_AT_ONCE = 1 << 22
_LOOKUP_ROWS = 16
_QUANTIZED_ONLY = (
    *("scales", "scale_multipliers", "offsets", "offset_multipliers", "zeros", "table"),
    *("BITS", "ZERO", "SPAN", "HAS_FLOAT8"),
    *("SCALE_GROUP", "SCALE_SUBGROUP", "OFFSET_GROUP", "OFFSET_SUBGROUP"),
)


@dataclass(frozen=True)
class Matrix:
    num_inputs: int
    order: Tensor | None
    """Column `i` belongs to input `order[i]`."""
    arguments: dict[str, Any]
    """Those of `dequantize_slab` that describe a matrix."""

    @property
    def height(self) -> int:
        """Rows, with their padding."""
        return int(self.arguments["height"])

    @property
    def dense(self) -> Tensor | None:
        return self.arguments["weights"] if self.arguments["KIND"] == "dense" else None

    def expand_rows(
        self, backend: Backend, out: Tensor, indexes: Tensor, count: Tensor, **changed: Any
    ) -> None:
        """Dequantize the first `count` of the rows `indexes`, for which `out` has room."""
        backend.launch(
            slabs.look_up,
            (ceil_div(len(out), _LOOKUP_ROWS), ceil_div(self.num_inputs, _SLAB)),
            **strided(out=out),
            count=count,
            token_ids=indexes,
            width=self.num_inputs,
            order=self.order,
            BLOCK_ROWS=_LOOKUP_ROWS,
            **self.arguments | changed,
        )


def signature(weight: Weight) -> Hashable:
    """Weights with equal signatures can be parts of one matrix."""

    def of_scales(scales: Scales | None) -> Hashable:
        return scales and (scales.values.dtype, scales.group_size, scales.subgroup_size)

    def contents(tensor: Tensor | None) -> Hashable:
        return None if tensor is None else tensor.numpy().tobytes()

    if isinstance(weight, DenseWeight):
        return weight.tensor.dtype
    assert isinstance(weight, QuantizedWeight)
    common = (type(weight), weight.codes.bits, of_scales(weight.scales))
    if isinstance(weight, IntegerWeight):
        zero = weight.zero if isinstance(weight.zero, int) else None
        return *common, zero, of_scales(weight.offsets), contents(weight.order)
    return *common, contents(weight.table if isinstance(weight, CodebookWeight) else None)


def stack_rows(parts: Sequence[Tensor], *, gated: bool) -> Tensor:
    if not gated:
        return parts[0] if len(parts) == 1 else torch.cat(list(parts))
    runs = [_pad_rows(part, _GATE_RUN).unflatten(0, (-1, _GATE_RUN)) for part in parts]
    return torch.stack(runs, dim=1).flatten(0, 2)


def upload_matrix(
    weights: Sequence[Weight], backend: Backend, *, gated: bool = False, on_host: bool = False
) -> Matrix:
    """`on_host` only packs it, for a caller who will place its tensors."""
    first = weights[0]
    upload: _Upload = Tensor.contiguous if on_host else backend.gpu.upload
    arguments: dict[str, Any] = dict.fromkeys(_QUANTIZED_ONLY) | {"KIND": KINDS[type(first)]}
    if dense := [weight.tensor for weight in weights if isinstance(weight, DenseWeight)]:
        stacked = upload(stack_rows(dense, gated=gated))
        arguments |= {"weights": stacked, "height": len(stacked)}
    else:
        arguments |= _upload_quantized(weights, backend, gated, upload)
    order = first.order if isinstance(first, IntegerWeight) else None
    return Matrix(first.shape[1], None if order is None else upload(order), arguments)


def _upload_quantized(
    weights: Sequence[Any], backend: Backend, gated: bool, upload: _Upload
) -> dict[str, Any]:
    first = weights[0]
    bits, num_inputs = first.codes.bits, first.shape[1]
    width = ceil_div(num_inputs, _SLAB) * _SLAB
    group_sizes = []

    def stack(parts: Sequence[Tensor]) -> Tensor:
        return _pad_rows(stack_rows(parts, gated=gated), _TALLEST_TILE)

    def by_group(parts: Sequence[Tensor], size: int) -> tuple[Tensor, int]:
        # One size for every width, so that row-wide scales are compiled once.
        size = size if size < num_inputs else _WHOLE_ROW
        group_sizes.append(size)
        values = stack(parts)
        return upload(functional.pad(values, (0, ceil_div(width, size) - values.shape[1])).T), size

    def two_levels(name: str, parts: Sequence[Scales]) -> dict[str, Any]:
        values, size = by_group([part.values for part in parts], parts[0].group_size)
        levels = {f"{name}s": values, f"{name.upper()}_GROUP": size}
        if multipliers := [part.multipliers for part in parts if part.multipliers is not None]:
            values, size = by_group(multipliers, parts[0].subgroup_size)
            levels |= {f"{name}_multipliers": values, f"{name.upper()}_SUBGROUP": size}
        return levels

    packed = [stack(planes) for planes in zip(*map(_pack, weights), strict=True)]
    words = torch.cat([plane.transpose(0, 1).flatten(1) for plane in packed], dim=1)
    arguments = {"weights": upload(words), "height": len(packed[0]), "BITS": bits}
    arguments |= two_levels("scale", [weight.scales for weight in weights])
    if isinstance(first, IntegerWeight):
        if isinstance(first.zero, int):
            arguments["ZERO"] = first.zero
        else:
            zeros = [weight.zero for weight in weights]
            arguments["zeros"], _ = by_group(zeros, first.scales.group_size)
        if first.offsets:
            arguments |= two_levels("offset", [weight.offsets for weight in weights])
    elif isinstance(first, CodebookWeight):
        arguments["table"] = upload(first.table.float())
    else:
        arguments["HAS_FLOAT8"] = backend.gpu.architecture.has_float8
    return arguments | {"SPAN": math.gcd(_WIDEST_SPAN, *group_sizes)}


def _pack(weight: QuantizedWeight) -> list[Tensor]:
    """int32 [rows, slabs, words] for each plane."""
    (num_rows, num_inputs), bits = weight.shape, weight.codes.bits
    num_slabs = ceil_div(num_inputs, _SLAB)
    planes = {
        size: torch.empty(num_rows, num_slabs, 8 * size, 2, dtype=torch.uint8)
        for size in (1, 2, 4, 8)
        if bits & size
    }
    step = ceil_div(_CODES_AT_ONCE, num_inputs)
    for start in range(0, num_rows, step):
        rows = slice(start, start + step)
        codes = functional.pad(weight.select_rows(rows).codes.unpack(), (0, -num_inputs % _SLAB))
        for size, plane in planes.items():
            # [rows, slabs, the bytes of a half, the fields of a byte, halves]
            fields = (codes >> bits % size & (1 << size) - 1).view(
                len(codes), num_slabs, 2, -1, 8 * size
            )
            merged = fields[..., 0, :].clone()
            for field in range(1, 8 // size):
                merged |= fields[..., field, :] << field * size
            plane[rows, ..., 0], plane[rows, ..., 1] = merged.unbind(2)
    return [plane.flatten(2).view(torch.int32) for plane in planes.values()]


def _pad_rows(tensor: Tensor, multiple: int) -> Tensor:
    if missing := -len(tensor) % multiple:
        return torch.cat([tensor, tensor.new_zeros(missing, *tensor.shape[1:])])
    return tensor
