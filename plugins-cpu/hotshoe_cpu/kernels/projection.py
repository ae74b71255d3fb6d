"""What a linear layer does around its product, whatever its weights: a norm before, and a bias,
activation, gate or sum after."""

from collections.abc import Callable
from typing import NamedTuple

from hotshoe_cpu.calls import NO_ACTIVATION, Bytes, Floats, Multiply, Operands, PackRows, Stored
from hotshoe_cpu.geometry import GROUP, LINE_BYTES
from hotshoe_cpu.kernels.functions import (
    activate,
    ceil_div,
    claim_floats,
    moments,
    normalized,
    prefetch_floats,
    rows_per_share,
)
from hotshoe_cpu.kernels.product import STRIP_GROUP
from hotshoe_cpu.simd.build import LANES, PANEL, STORED_BYTES, STRIP_ROW, TILE_ROWS, jit
from hotshoe_cpu.simd.entry import kernel
from hotshoe_cpu.simd.memory import load, load_some, store, store_some
from hotshoe_cpu.simd.pointer import address_of, as_bytes, prefetch, prefetch_far
from hotshoe_cpu.simd.vector import Vector

_AHEAD = 4096
"""Bytes to prefetch by when weights are read once, straight from memory."""


class Reading(NamedTuple):
    """One strip's pass over a panel."""

    panel: Stored
    ahead: Bytes
    pace: int
    """Bytes to prefetch for each group, from `ahead` on."""
    is_first: bool
    """Of this thread's passes over the panel."""
    is_only: bool


def prefetcher(height: int, steps: int, group_bytes: int) -> Callable[[Reading, int, int], None]:
    """Make a step's share of a group's prefetch. All at once, it would hold up the arithmetic."""
    # The processor's own prefetcher follows lower tiles, and `prefetch_far` would disturb it.
    # Higher ones take their weights slowly enough for the first cache.
    fetch = prefetch_far if 2 < height <= 6 else prefetch

    @jit
    def fetch_ahead(reading: Reading, group: int, step: int) -> None:
        start = reading.ahead + group * reading.pace + step * (reading.pace // steps)
        for line in range(ceil_div(group_bytes, steps * LINE_BYTES)):
            fetch(start + line * LINE_BYTES)

    return fetch_ahead


@jit
def _strip_height(num_rows: int) -> int:
    """Strips are of one height, since a low tile would wait for its own sums."""
    return 2 * ceil_div(num_rows, 2 * ceil_div(num_rows, TILE_ROWS))


@jit
def put_floats(a: PackRows, row: Operands, x: Floats, num_groups: int) -> None:
    for group in range(num_groups):
        for i in range(0, GROUP, LANES):
            store(row + group * STRIP_GROUP + i, load(x + group * GROUP + i))


def define_pack_rows(put_row: Callable[[PackRows, Operands, Floats, int], None]) -> None:
    """`put_row` writes a row of whole groups into its strip."""

    @kernel(lambda a, threads: (a.rows[0], rows_per_share(a.width)))
    def pack_rows(a: PackRows, first: int, end: int, scratch: Floats) -> None:
        num_groups, normed = ceil_div(a.width, GROUP), address_of(a.norm) != 0
        prefetch_floats(a.norm, a.width if normed else 0)
        height = _strip_height(a.rows[0])
        for row in range(first, end):
            x = a.x[a.indexes[row] if address_of(a.indexes) else row]
            found = moments(x, a.width, a.eps, a.norm_bias) if normed else (0.0, 1.0)
            if address_of(a.order):
                for i in range(a.width):
                    scratch[i] = x[a.order[i]]
                x = scratch
            if normed or a.width % GROUP:
                for i in range(0, num_groups * GROUP, LANES):
                    values = load_some(x + i, a.width - i, 0.0)
                    if normed:
                        values = normalized(values, found, a.norm, a.norm_bias, i, a.width - i)
                    store(scratch + i, values)
                x = scratch
            strip = a.strips + row // height * num_groups * STRIP_GROUP
            put_row(a, strip + row % height * STRIP_ROW, x, num_groups)


@jit
def _biased(a: Multiply, sums: Floats, panel: int, at: int) -> Vector:
    values = load(sums + at)
    return values + load(a.bias + panel * PANEL + at) if address_of(a.bias) else values


def define_multiply(tile: Callable[..., None]) -> None:
    """`tile(rows, (call, out, strip, reading))` fills `out`, [rows, PANEL].

    It prefetches as `reading` says, and may use the memory after a whole tile's `out`.
    """

    @kernel(lambda a, threads: (a.num_panels * ceil_div(a.rows[0], TILE_ROWS), 1))
    def multiply(a: Multiply, first: int, end: int, scratch: Floats) -> None:
        """A unit is one tile. A panel's strips are adjacent units, so that it is read once."""
        num_rows = a.rows[0]
        num_strips = ceil_div(num_rows, TILE_ROWS)
        # With a gate, a panel's registers are gate and value by turns.
        spacing = 2 if a.gated else 1
        height, is_only = _strip_height(num_rows), num_strips == 1
        # Each row fetches its part of the next panel, which keeps memory busy throughout.
        part = ceil_div(a.panel_size * STORED_BYTES, num_rows)
        for unit in range(first, end):
            panel, strip = divmod(unit, num_strips)
            first_row, first_output = strip * height, panel * PANEL // spacing
            rows = min(height, num_rows - first_row)
            weights, following = a.panels[panel], as_bytes(a.panels[panel + 1])
            ahead = as_bytes(weights) + _AHEAD if is_only else following + first_row * part
            pace = ceil_div(rows * part, a.num_groups)
            reading = Reading(weights, ahead, pace, unit == first or not strip, is_only)
            for row in range(first_row, first_row + rows):
                claim_floats(a.out[row] + first_output, PANEL // spacing)
            x = a.strips + strip * a.num_groups * STRIP_GROUP
            tile(rows, (a, scratch, x, reading))

            for row in range(rows):
                sums = scratch + row * PANEL
                for register in range(PANEL // LANES // spacing):
                    values = _biased(a, sums, panel, register * spacing * LANES)
                    if a.activation != NO_ACTIVATION:
                        values = activate(a.activation, values)
                    if a.gated:
                        values *= _biased(a, sums, panel, (2 * register + 1) * LANES)
                    output = first_output + register * LANES
                    out, count = a.out[first_row + row] + output, a.num_outputs - output
                    if a.accumulate:
                        values += load_some(out, count, 0.0)
                    store_some(out, count, values)
