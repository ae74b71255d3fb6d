"""The floating-point product of a strip and a panel, for dense layers and for attention."""

from collections.abc import Callable

from hotshoe_cpu.calls import Bytes, Floats, Operands, Stored
from hotshoe_cpu.geometry import GROUP, LINE_BYTES
from hotshoe_cpu.simd.build import DEPTH, PANEL, STORED_BYTES, STRIP_ROW, TILE_ROWS, jit
from hotshoe_cpu.simd.pointer import as_words, prefetch, prefetch_far
from hotshoe_cpu.simd.tile import multiply_add, store_tile, zero_tile

STRIP_GROUP = TILE_ROWS * STRIP_ROW
STRIP_AHEAD = 8 * STRIP_GROUP
"""Strips are prefetched this far ahead, since other cores wrote some of them."""
PANEL_GROUP = PANEL * GROUP
STEPS = GROUP // DEPTH
"""Multiply-adds of a tile, for each group."""
STEP_BYTES = PANEL * DEPTH * STORED_BYTES


def any_height(for_height: Callable[[int], Callable[..., None]]) -> Callable[..., None]:
    """Make `run(rows, arguments)`, which calls the lowest tile of `rows` rows or one more."""

    def link(
        height: int, run: Callable[..., None], taller: Callable[..., None]
    ) -> Callable[..., None]:
        return jit(lambda rows, each: run(*each) if rows <= height else taller(rows, each))

    chain: Callable[..., None] = jit(lambda rows, each: None)
    for height in (*range(TILE_ROWS, 0, -2), 1):
        chain = link(height, jit(for_height(height)), chain)
    return chain


def product(
    locate: Callable[..., tuple[Stored, Bytes, int]], scattered: bool
) -> Callable[..., None]:
    """Make `multiply(rows, (out, stride, strip, num_groups, panel))`.

    `locate(panel, group)` says where a group of the panel's inputs is, where to prefetch while
    working on it, and how many bytes to move that on by at each step. A `scattered` panel is K or
    V, whose pieces are too short for the processor's own prefetcher, and whose strips are at hand.
    """
    fetch = prefetch_far if scattered else prefetch

    def for_height(height: int) -> Callable[..., None]:
        zeros = zero_tile(height)

        def multiply(
            out: Floats, stride: int, strip: Operands, num_groups: int, panel: object
        ) -> None:
            sums = zeros()
            for group in range(num_groups):
                weights, ahead, pace = locate(panel, group)
                for i in range(STEPS):
                    fetch(ahead)
                    if STEP_BYTES > LINE_BYTES:
                        fetch(ahead + LINE_BYTES)
                    if not scattered and height > 2:
                        prefetch(strip + STRIP_AHEAD + i * TILE_ROWS * DEPTH)
                    ahead += pace
                    sums = multiply_add(sums, strip + i * DEPTH, weights + i * DEPTH * PANEL)
                strip += STRIP_GROUP
            store_tile(out, stride, sums)

        return multiply

    return any_height(for_height)


@jit
def put_output(panel: Stored, output: int, source: Stored, count: int) -> None:
    """Write the first `count` inputs of one of a panel's outputs."""
    column, words = as_words(panel) + output, as_words(source)
    for i in range(count // DEPTH):
        column[i * PANEL] = words[i]
