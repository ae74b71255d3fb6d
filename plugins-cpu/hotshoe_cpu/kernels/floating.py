"""Linear layers whose codes stand for floats, such as FP8 and NF4. Their inputs stay floats."""

from collections.abc import Callable

from hotshoe_cpu.calls import Floats, Multiply, Operands
from hotshoe_cpu.geometry import FLOAT8_FACTOR
from hotshoe_cpu.kernels.functions import ceil_div
from hotshoe_cpu.kernels.packed import (
    GROUP_BYTES,
    MOST_GROUP_BYTES,
    PACKING,
    clear,
    read_codes,
    read_scales,
)
from hotshoe_cpu.kernels.product import STEPS, STRIP_GROUP, any_height
from hotshoe_cpu.kernels.projection import (
    Reading,
    define_multiply,
    define_pack_rows,
    prefetcher,
    put_floats,
)
from hotshoe_cpu.simd.build import DEPTH
from hotshoe_cpu.simd.tile import add_scaled, code_multiplier, zero_tile

_FACTOR = FLOAT8_FACTOR if PACKING.values == "float8" else 1.0
_multiply_add = code_multiplier(PACKING.values)


def _for_height(height: int) -> Callable[..., None]:
    zeros = zero_tile(height)
    fetch_ahead = prefetcher(height, STEPS, MOST_GROUP_BYTES)

    def multiply(a: Multiply, out: Floats, strip: Operands, reading: Reading) -> None:
        panel = reading.panel
        clear(out, height)
        for span in range(ceil_div(a.num_groups, a.span)):
            header, panel, sums = panel, panel + a.header_bytes, zeros()
            for group in range(min(a.span, a.num_groups - span * a.span)):
                for step in range(STEPS):
                    fetch_ahead(reading, span * a.span + group, step)
                    codes = read_codes(panel, step)
                    sums = _multiply_add(sums, strip + step * DEPTH, codes, a.table)
                strip, panel = strip + STRIP_GROUP, panel + GROUP_BYTES
            add_scaled(out, sums, read_scales(header, 0)[0] * _FACTOR, None, None, None)

    return multiply


define_pack_rows(put_floats)
define_multiply(any_height(_for_height))
