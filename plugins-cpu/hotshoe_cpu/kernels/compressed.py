"""bfloat16 panels in three quarters of the bytes, without loss.

A weight's high byte is its sign and most of its exponent, and a group seldom has more than 16
different ones. So a group keeps its low bytes, a 4-bit code for each high byte, and a sorted table
of what the codes stand for. Any other group *spills* its high bytes into a separate array.
"""

from collections.abc import Callable

from hotshoe_cpu.calls import Bytes, Floats, Multiply, Operands, Repack, Stored
from hotshoe_cpu.geometry import LINE_BYTES, TABLE_BYTES
from hotshoe_cpu.kernels.product import PANEL_GROUP, STRIP_AHEAD, STRIP_GROUP, any_height
from hotshoe_cpu.kernels.projection import Reading, prefetcher
from hotshoe_cpu.simd.build import GEOMETRY, PANEL, TILE_ROWS, jit
from hotshoe_cpu.simd.bytes import (
    WIDTH,
    exceeds,
    high_bytes,
    joined,
    least,
    load_bytes,
    load_table,
    low_bytes,
    smallest,
    translate,
)
from hotshoe_cpu.simd.memory import store_row
from hotshoe_cpu.simd.pointer import address_of, as_bytes, as_longs, atomic_decrement, prefetch
from hotshoe_cpu.simd.tile import multiply_add_held, store_tile, zero_tile
from hotshoe_cpu.simd.vector import Vector

_GROUP_BYTES = GEOMETRY.compressed_group_bytes
_TABLES_PER_LINE = LINE_BYTES // TABLE_BYTES
_PAIRS = PANEL_GROUP // (2 * WIDTH)
"""Of registers, in a group's low bytes."""
_PAIR_INPUTS = 2 * WIDTH // PANEL
_SPILLED = 0xFF
"""As a table's first half, which is then not sorted. Its second half is the spill's offset."""


@jit
def _place(panel: Stored, group: int) -> tuple[Bytes, Bytes]:
    """A group's table and its low bytes. A line of tables comes before the groups that use it."""
    run, index = divmod(group, _TABLES_PER_LINE)
    tables = as_bytes(panel) + run * (LINE_BYTES + _TABLES_PER_LINE * _GROUP_BYTES)
    return tables + index * TABLE_BYTES, tables + LINE_BYTES + index * _GROUP_BYTES


@jit
def _fill_table(table: Bytes, highs: Bytes) -> bool:
    """Whether all the different bytes fit."""
    floor = 0
    for entry in range(TABLE_BYTES + 1):
        # Bytes below the floor wrap around, and come out above 255.
        gaps = load_bytes(highs) - floor
        for i in range(WIDTH, PANEL_GROUP if floor < 256 else 0, WIDTH):
            gaps = least(gaps, load_bytes(highs + i) - floor)
        floor += smallest(gaps) + 1
        if entry < TABLE_BYTES:
            table[entry] = min(floor - 1, 255)
    return floor > 256


@jit
def _codes(table: Bytes, highs: Vector) -> Vector:
    codes = exceeds(highs, table[0])
    for entry in range(1, TABLE_BYTES - 1):
        codes += exceeds(highs, table[entry])
    return codes


@jit
def compress(a: Repack, panel: Stored, group: int, plain: Stored) -> None:
    """Uses the memory after the `plain` group."""
    (table, lows), highs = _place(panel, group), as_bytes(plain + PANEL_GROUP)
    for i in range(0, PANEL_GROUP, WIDTH):
        store_row(lows + i, low_bytes(plain + i))
        store_row(highs + i, high_bytes(plain + i))
    if _fill_table(table, highs):
        for i in range(0, PANEL_GROUP // 2, WIDTH):
            first, second = load_bytes(highs + 2 * i), load_bytes(highs + 2 * i + WIDTH)
            store_row(lows + PANEL_GROUP + i, _codes(table, first) | _codes(table, second) << 4)
    else:
        offset = -atomic_decrement(a.minus_num_spills) * PANEL_GROUP
        as_longs(table)[0], as_longs(table)[1] = _SPILLED, offset
        for i in range(0, PANEL_GROUP, WIDTH):
            store_row(a.spills + offset + i, load_bytes(highs + i))


@jit
def _open(panel: Stored, group: int, spills: Bytes) -> tuple[Bytes, Vector, Bytes]:
    """A group's low bytes, its table, and its spill or null."""
    table, lows = _place(panel, group)
    spill = address_of(spills) + as_longs(table)[1] if as_longs(table)[0] == _SPILLED else 0
    return lows, load_table(table), as_bytes(spill)


@jit
def _pair(opened: tuple[Bytes, Vector, Bytes], at: int) -> tuple[Vector, Vector]:
    """The `2 * WIDTH` weights from `at` on."""
    lows, table, spill = opened
    if address_of(spill):
        first, second = load_bytes(spill + at), load_bytes(spill + at + WIDTH)
    else:
        codes = load_bytes(lows + PANEL_GROUP + (at >> 1))
        first, second = translate(table, codes & 15), translate(table, codes >> 4)
    return joined(load_bytes(lows + at), first), joined(load_bytes(lows + at + WIDTH), second)


@jit
def expand(plain: Stored, panel: Stored, group: int, spills: Bytes) -> None:
    opened = _open(panel, group, spills)
    for at in range(0, PANEL_GROUP, 2 * WIDTH):
        first, second = _pair(opened, at)
        store_row(plain + at, first)
        store_row(plain + at + WIDTH, second)


def _for_height(height: int) -> Callable[..., None]:
    zeros = zero_tile(height)
    fetch_ahead = prefetcher(height, _PAIRS, _GROUP_BYTES)

    def multiply(
        a: Multiply, out: Floats, strip: Operands, reading: Reading, plain: Stored
    ) -> None:
        sums = zeros()
        for group in range(a.num_groups):
            opened = _open(reading.panel, group, a.spills)
            for pair in range(_PAIRS):
                at = 2 * WIDTH * pair
                fetch_ahead(reading, group, pair)
                first, second = _pair(opened, at)
                if not reading.is_only:
                    store_row(plain + at, first)
                    store_row(plain + at + WIDTH, second)
                if height > 2:
                    prefetch(strip + STRIP_AHEAD + pair * _PAIR_INPUTS * TILE_ROWS)
                inputs = strip + pair * _PAIR_INPUTS
                sums = multiply_add_held(sums, inputs, first)
                sums = multiply_add_held(sums, inputs + _PAIR_INPUTS // 2, second)
            strip, plain = strip + STRIP_GROUP, plain + PANEL_GROUP
        store_tile(out, PANEL, sums)

    return multiply


multiply_and_expand = any_height(_for_height)
"""Like the plain product, and leaves the panel expanded in `plain` for any other strips."""
