"""Linear layers and embeddings with floating-point weights."""

from hotshoe_cpu.calls import Bytes, Floats, Lookup, Multiply, Operands, Repack, Stored
from hotshoe_cpu.geometry import GROUP
from hotshoe_cpu.kernels.compressed import compress, expand, multiply_and_expand
from hotshoe_cpu.kernels.product import PANEL_GROUP, STEPS, product, put_output
from hotshoe_cpu.kernels.projection import (
    Reading,
    define_multiply,
    define_pack_rows,
    put_floats,
)
from hotshoe_cpu.simd.build import GEOMETRY, LANES, PANEL, TILE_ROWS, jit
from hotshoe_cpu.simd.entry import kernel
from hotshoe_cpu.simd.memory import load, store, store_some
from hotshoe_cpu.simd.pointer import address_of, as_stored, as_words

_COMPRESSED = GEOMETRY.compresses


@kernel(lambda a, threads: (a.num_panels, 1))
def repack(a: Repack, first: int, end: int, scratch: Floats) -> None:
    for panel in range(first, end):
        # A group at a time, so that the lines being written stay in cache.
        for start in range(0, a.width, GROUP):
            stored = a.panels[panel]
            plain = as_stored(scratch) if _COMPRESSED else stored + start * PANEL
            for i in range(0, PANEL_GROUP if _COMPRESSED else 0, LANES):
                store(plain + i, 0.0)
            for output in range(PANEL):
                source = as_stored(a.sources[panel * PANEL + output])
                if address_of(source):
                    put_output(plain, output, source + start, min(GROUP, a.width - start))
            if _COMPRESSED:
                compress(a, stored, start // GROUP, plain)


@kernel(lambda a, threads: (a.rows[0], 1))
def lookup(a: Lookup, first: int, end: int, scratch: Floats) -> None:
    for row in range(first, end):
        panel, output = divmod(a.token_ids[row], PANEL)
        for start in range(0, a.width, GROUP):
            stored = a.panels[panel]
            plain = as_stored(scratch + GROUP) if _COMPRESSED else stored + start * PANEL
            if _COMPRESSED:
                expand(plain, stored, start // GROUP, a.spills)
            for i in range(STEPS):
                as_words(scratch)[i] = as_words(plain)[i * PANEL + output]
            for i in range(0, GROUP, LANES):
                at = start + i
                store_some(a.out[row] + at, a.width - at, load(as_stored(scratch) + i))


@jit
def _locate(source: tuple[Reading, Stored], group: int) -> tuple[Stored, Bytes, int]:
    reading, plain = source
    return plain + group * PANEL_GROUP, reading.ahead + group * reading.pace, reading.pace // STEPS


_multiply = product(_locate, scattered=False)


@jit
def _tile(rows: int, arguments: tuple[Multiply, Floats, Operands, Reading]) -> None:
    a, out, strip, reading = arguments
    plain = as_stored(out + TILE_ROWS * PANEL) if _COMPRESSED else reading.panel
    if _COMPRESSED and reading.is_first:
        multiply_and_expand(rows, (a, out, strip, reading, plain))
    else:
        _multiply(rows, (out, PANEL, strip, a.num_groups, (reading, plain)))


define_pack_rows(put_floats)
define_multiply(_tile)
