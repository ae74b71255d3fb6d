"""Linear layers whose weights are integers, times inputs rounded to int8 in groups of 32.

No scale spans two tokens, and a group's integer sum is exact, so results are batch-invariant.
"""

import math
from collections.abc import Callable

import numpy as np

from hotshoe_cpu.calls import Floats, Multiply, Operands, PackRows
from hotshoe_cpu.geometry import GROUP
from hotshoe_cpu.kernels.functions import ceil_div, largest_magnitude
from hotshoe_cpu.kernels.packed import (
    GROUP_BYTES,
    HAS_OFFSETS,
    MOST_GROUP_BYTES,
    NUM_SUBGROUPS,
    PACKING,
    SUBGROUP,
    clear,
    read_codes,
    read_scales,
)
from hotshoe_cpu.kernels.product import STEPS, STRIP_AHEAD, STRIP_GROUP, any_height
from hotshoe_cpu.kernels.projection import Reading, define_multiply, define_pack_rows, prefetcher
from hotshoe_cpu.simd.build import DEPTH, LANES, STRIP_ROW, jit
from hotshoe_cpu.simd.memory import load, store
from hotshoe_cpu.simd.pointer import as_floats, as_ints, prefetch
from hotshoe_cpu.simd.tile import add_scaled, code_multiplier, tile_from_strip
from hotshoe_cpu.simd.vector import fma, splat, total

# After a group's codes in a strip, in bytes. The last two have a word for each subgroup.
SCALE = GROUP
START = SCALE + 4
"""Minus the weights' zero code times the sum of the codes: where an integer sum starts."""
SUM = START + 4 * NUM_SUBGROUPS
"""The sum of the rounded inputs, which the weights' offsets multiply."""

_ONE_STEP = np.float32(1 / 127)
_ROUNDER = 1.5 * 2**23
_SUBGROUP_STEPS = STEPS // NUM_SUBGROUPS
_multiply_add = code_multiplier(PACKING.values)


@jit
def _quantize(a: PackRows, row: Operands, x: Floats, num_groups: int) -> None:
    # In two passes, because shorter chains of dependent steps overlap better.
    for group in range(num_groups):
        scale = largest_magnitude(x + group * GROUP, GROUP) * _ONE_STEP
        as_floats(row + group * STRIP_GROUP + SCALE)[0] = scale
    for group in range(num_groups):
        packed, values = row + group * STRIP_GROUP, x + group * GROUP
        scale = as_floats(packed + SCALE)[0]
        inverse = np.float32(1) / scale
        for subgroup in range(NUM_SUBGROUPS):
            sums = splat(0.0)
            for i in range(subgroup * SUBGROUP, (subgroup + 1) * SUBGROUP, LANES):
                codes = fma(load(values + i), inverse, _ROUNDER) - _ROUNDER
                store(packed + i, codes)
                sums += codes
            count = total(sums)
            as_ints(packed + START)[subgroup] = -a.zero * np.int32(count)
            as_floats(packed + SUM)[subgroup] = scale * count
            if math.isnan(count):
                # Integers cannot hold a NaN, so the scale carries it.
                as_floats(packed + SCALE)[0] = count


def _for_height(height: int) -> Callable[..., None]:
    start_sums = tile_from_strip(height)
    fetch_ahead = prefetcher(height, STEPS, MOST_GROUP_BYTES)

    def multiply(a: Multiply, out: Floats, strip: Operands, reading: Reading) -> None:
        panel = reading.panel
        clear(out, height)
        for span in range(ceil_div(a.num_groups, a.span)):
            header, panel = panel, panel + a.header_bytes
            for group in range(min(a.span, a.num_groups - span * a.span)):
                for row in range(height if height > 2 else 0):
                    prefetch(strip + 2 * STRIP_AHEAD + row * STRIP_ROW)
                for subgroup in range(NUM_SUBGROUPS):
                    sums = start_sums(strip + START + 4 * subgroup)
                    for i in range(_SUBGROUP_STEPS):
                        step = subgroup * _SUBGROUP_STEPS + i
                        fetch_ahead(reading, span * a.span + group, step)
                        codes = read_codes(panel, step)
                        sums = _multiply_add(sums, strip + step * DEPTH, codes, a.table)
                    scales, offsets = read_scales(header, group * NUM_SUBGROUPS + subgroup)
                    if HAS_OFFSETS:
                        row_sums = strip + SUM + 4 * subgroup
                        add_scaled(out, sums, scales, strip + SCALE, offsets, row_sums)
                    else:
                        add_scaled(out, sums, scales, strip + SCALE, None, None)
                strip, panel = strip + STRIP_GROUP, panel + GROUP_BYTES

    return multiply


define_pack_rows(_quantize)
define_multiply(any_height(_for_height))
