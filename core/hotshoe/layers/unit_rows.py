"""Scales each row of a matrix to a length of 1, and keeps its layout."""

from dataclasses import replace

import torch

from hotshoe.spec import DenseWeight, IntegerWeight, QuantizedWeight, Scales, Weight

_PIECE_ROWS = 4096


def with_unit_rows(weight: Weight) -> Weight:
    # A piece at a time, since an output head is gigabytes in float32.
    pieces = [slice(start, start + _PIECE_ROWS) for start in range(0, weight.shape[0], _PIECE_ROWS)]
    lengths = [weight.select_rows(rows).dequantize(torch.float32).norm(dim=1) for rows in pieces]
    divisors = torch.cat(lengths).clamp(min=1e-12)[:, None]
    if isinstance(weight, DenseWeight):
        scaled = torch.empty_like(weight.tensor)
        for rows in pieces:
            scaled[rows] = weight.tensor[rows] / divisors[rows]
        return DenseWeight(scaled)

    def divided(scales: Scales) -> Scales:
        return replace(scales, values=scales.values / divisors)

    if isinstance(weight, IntegerWeight) and weight.offsets:
        weight = replace(weight, offsets=divided(weight.offsets))
    if isinstance(weight, QuantizedWeight):
        return replace(weight, scales=divided(weight.scales))
    return with_unit_rows(DenseWeight(weight.dequantize(torch.float32)))
