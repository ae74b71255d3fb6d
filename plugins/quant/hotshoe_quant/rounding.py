"""Dense matrices to quantized ones, without calibration data.

Codes are chosen against a scale that is already rounded to bfloat16, so its few digits cost
nothing, and it has the range of any weight.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from hotshoe.spec import (
    INPUT_GROUP,
    BitPlane,
    CodebookWeight,
    Codes,
    Float8Weight,
    IntegerWeight,
    Scales,
)
from hotshoe_quant.chunks import map_rows

GROUP_SIZE = INPUT_GROUP
"""Ranks cut a matrix between such groups, so they round it as one rank does."""

_SMALLEST_SCALE = 1e-30
_FP8_MAX = torch.finfo(torch.float8_e4m3fn).max
# Where a group's extreme value may land. Past the last level it is clipped, for finer steps.
_INT4_REACHES = (-6.88, -7.23, -7.58, -7.94, -8.29, -8.64)
_NF4_REACHES = (115, 124, 133)
# NormalFloat's levels, times 127. Whole numbers let kernels use integer arithmetic.
_NF4_LEVELS = (-127, -88, -67, -50, -36, -23, -12, 0, 10, 20, 31, 43, 56, 71, 92, 127)


def to_int8(matrix: Tensor) -> IntegerWeight:
    codes, scales = _by_groups(_round_int8, matrix)
    return IntegerWeight(_codes(codes, 8, matrix, signed=True), Scales(scales, GROUP_SIZE), 128)


def to_int4(matrix: Tensor, importance: Tensor | None = None) -> IntegerWeight:
    """`importance` is what a squared error costs in each column."""
    codes, scales = _by_groups(partial(_round_int4, importance), matrix)
    return IntegerWeight(_codes(codes, 4, matrix), Scales(scales, GROUP_SIZE), 8)


def to_fp8(matrix: Tensor) -> Float8Weight:
    codes, scales = _by_groups(_round_fp8, matrix)
    return Float8Weight(_codes(codes, 8, matrix), Scales(scales, GROUP_SIZE))


def to_nf4(matrix: Tensor, importance: Tensor | None = None) -> CodebookWeight:
    codes, scales = _by_groups(partial(_round_nf4, importance), matrix)
    table = torch.tensor(_NF4_LEVELS, dtype=torch.float32)
    return CodebookWeight(_codes(codes, 4, matrix), Scales(scales, GROUP_SIZE), table)


def _by_groups(
    round_groups: Callable[[Tensor], tuple[Tensor, Tensor]], matrix: Tensor
) -> list[Tensor]:
    """`round_groups` makes codes and scales of [rows, groups, size], which it may overwrite."""
    return map_rows(lambda rows: round_groups(_in_groups(rows)), matrix)


def _in_groups(values: Tensor) -> Tensor:
    """A float32 copy, whose last dimension is cut into groups."""
    padding = -values.shape[-1] % GROUP_SIZE
    padded = pad(values, (0, padding)) if padding else values
    copy = padded.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    return copy.view(*values.shape[:-1], -1, GROUP_SIZE)


def _codes(packed: Tensor, bits: int, matrix: Tensor, signed: bool = False) -> Codes:
    plane = BitPlane(packed.view(torch.uint8)[:, None], bits, GROUP_SIZE // 2 if bits == 4 else 1)
    return Codes((plane,), bits, matrix.shape[1], signed)


def _pack_nibbles(codes: Tensor) -> Tensor:
    low, high = codes.chunk(2, dim=-1)
    return low.add(high, alpha=16).to(torch.uint8)


def _extreme(groups: Tensor) -> Tensor:
    """Each group's value that is furthest from zero, with its sign."""
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    return torch.where(high > -low, high, low)


def _nonzero(scales: Tensor) -> Tensor:
    return scales.masked_fill(scales.abs() < _SMALLEST_SCALE, _SMALLEST_SCALE)


def _round_int8(groups: Tensor) -> tuple[Tensor, Tensor]:
    scales = _nonzero(_extreme(groups).abs() / 127).bfloat16()
    return groups.div_(scales.float()).round_().clamp_(-127, 127).to(torch.int8), scales


def _round_fp8(groups: Tensor) -> tuple[Tensor, Tensor]:
    scales = _nonzero(_extreme(groups).abs() / _FP8_MAX).bfloat16()
    codes = groups.div_(scales.float()).clamp_(-_FP8_MAX, _FP8_MAX).to(torch.float8_e4m3fn)
    return codes.view(torch.uint8), scales


def _round_int4(importance: Tensor | None, groups: Tensor) -> tuple[Tensor, Tensor]:
    scales = _fit_scales(groups, importance, _INT4_REACHES, _nearest_int4)
    return _pack_nibbles(_nearest_int4(groups.div_(scales.float())).add_(8)), scales


def _round_nf4(importance: Tensor | None, groups: Tensor) -> tuple[Tensor, Tensor]:
    codes, levels = _nf4_by_half_step()
    scales = _fit_scales(groups, importance, _NF4_REACHES, partial(_look_up, levels))
    return _pack_nibbles(_look_up(codes, groups.div_(scales.float()))), scales


def _fit_scales(
    groups: Tensor,
    importance: Tensor | None,
    reaches: Sequence[float],
    nearest: Callable[[Tensor], Tensor],
) -> Tensor:
    """Rounds at each reach, fits a scale to those levels by least squares, and keeps the best."""
    extreme = _nonzero(_extreme(groups))
    values = groups / extreme
    costs = None if importance is None else _in_groups(importance)
    weighted = values if costs is None else values * costs
    scaled, product = torch.empty_like(values), torch.empty_like(values)
    best_gain, best_step = torch.zeros_like(extreme), torch.full_like(extreme, 1 / reaches[0])
    for reach in reaches:
        levels = nearest(torch.mul(values, reach, out=scaled))
        overlap = torch.mul(levels, weighted, out=product).sum(-1, keepdim=True)
        squares = levels.square_() if costs is None else levels.square_().mul_(costs)
        step = overlap / squares.sum(-1, keepdim=True)
        gain = overlap * step  # What the fit takes off the squared error; NaN if all are zeros.
        best_step = torch.where(gain > best_gain, step, best_step)
        best_gain = best_gain.maximum(gain)
    return (best_step * extreme).bfloat16()


def _nearest_int4(values: Tensor) -> Tensor:
    return values.round_().clamp_(-8, 7)


def _look_up(by_half_step: Tensor, values: Tensor) -> Tensor:
    half_steps = values.mul_(2).add_(256).nan_to_num_().clamp_(0, 511).int()
    return by_half_step.index_select(0, half_steps.flatten()).view_as(values)


@cache
def _nf4_by_half_step() -> tuple[Tensor, Tensor]:
    """The nearest code and level for each half step from -128. All midpoints are half steps."""
    centres, levels = torch.arange(512) / 2 - 127.75, torch.tensor(_NF4_LEVELS).float()
    codes = (centres[:, None] - levels).abs().argmin(1)
    return codes.to(torch.uint8), levels[codes]
