"""Paged attention over a ragged batch.

Keys are taken in chunks at fixed positions. Each chunk gives a row a *summary* of its own, and
summaries are merged in order. So the bits are the same for prefill and for decode, however
`attention_plan` deals out the chunks.
"""

import math

from hotshoe_cpu.calls import (
    Attend,
    Bytes,
    Floats,
    Longs,
    MergeSplits,
    Operands,
    Stored,
)
from hotshoe_cpu.geometry import BLOCK_SIZE, CHUNK, GROUP
from hotshoe_cpu.kernels.attention_plan import (
    BAND,
    FIRST_SUMMARY,
    NONE,
    Strip,
    Unit,
    band_size,
    in_band,
    member,
    num_chunks,
    plan,
    strip_of,
    unit_at,
    visible,
)
from hotshoe_cpu.kernels.functions import (
    LOG2_E,
    ceil_div,
    claim_floats,
    exp2,
    padded,
    prefetch_floats,
    rough_exp2,
)
from hotshoe_cpu.kernels.kv_layout import QUANTIZED, keys_offset, scales_of
from hotshoe_cpu.kernels.product import PANEL_GROUP, STEP_BYTES, STRIP_GROUP, product
from hotshoe_cpu.simd.build import GEOMETRY, LANES, PANEL, STORED_BYTES, TILE_ROWS, jit
from hotshoe_cpu.simd.entry import Work, kernel
from hotshoe_cpu.simd.memory import load, load_some, store, store_some
from hotshoe_cpu.simd.pointer import (
    address_of,
    as_bytes,
    as_longs,
    as_operands,
    as_stored,
    call_address,
)
from hotshoe_cpu.simd.vector import fma, lane_numbers, largest, maximum, splat, total, where

_PIECE_BYTES = PANEL_GROUP * STORED_BYTES
"""A piece is one group of a panel of K or V."""
_PIECES_AHEAD = 8192 // _PIECE_BYTES
NO_SCORE = -1e30
"""Finite, so that merging two empty summaries gives no NaN."""
# A thread's scratch memory begins with a chunk's scores, [TILE_ROWS, CHUNK]. Then, in floats:
VALUE_SCALES = TILE_ROWS * CHUNK
WEIGHTS = VALUE_SCALES + CHUNK
SUMMARIES = WEIGHTS + TILE_ROWS * CHUNK

# Weights that are rounded to bfloat16 need no more than the short polynomial's precision.
_weight_exp2 = rough_exp2 if GEOMETRY.operand == "bfloat16" else exp2


@jit
def _place(a: Attend, strip: Strip, row: int) -> tuple[int, int]:
    """A row's token in the step, and its column in the queries and the result."""
    token, index = divmod(strip.first_row + row, a.group_size)
    head = strip.head * a.group_size + index
    return a.query_starts[strip.sequence] + token, head * a.head_size


@jit
def _summary_size(a: Attend) -> int:
    return padded(a.head_size) + 2 * LANES


@jit
def _split_summaries(a: Attend, strip: Strip, chunk: int) -> Floats:
    """Where a split strip keeps its summaries of its `chunk`-th chunk."""
    index = (strip.head * num_chunks(strip) + chunk) * strip.rows
    return a.summaries + (a.plan[strip.sequence][FIRST_SUMMARY] + index) * _summary_size(a)


@jit
def _first_block(strip: Strip, chunk: int) -> int:
    return max((strip.start // CHUNK + chunk) * CHUNK, strip.start) // BLOCK_SIZE


@jit
def _num_blocks(strip: Strip, chunk: int) -> int:
    end = min(ceil_div(strip.end, BLOCK_SIZE), _first_block(strip, chunk + 1))
    return end - _first_block(strip, chunk)


@jit
def _list_pieces(a: Attend, pieces: Longs, strip: Strip, chunk: int) -> Longs:
    """Write the addresses of a chunk's pieces in the order of their use, and return their end.

    Blocks lie far apart, so only a list lets the prefetch run far enough ahead.
    """
    size, num_blocks = padded(a.head_size), _num_blocks(strip, chunk)
    blocks = a.block_tables[strip.sequence] + _first_block(strip, chunk)
    count = size // PANEL
    of_values = pieces + num_blocks * count
    for block in range(num_blocks):
        keys = a.cache[blocks[block]] + keys_offset(strip.head, size)
        for i in range(count):
            pieces[block * count + i] = address_of(keys + i * PANEL_GROUP)
            of_values[i * num_blocks + block] = address_of(keys + (count + i) * PANEL_GROUP)
        if QUANTIZED:
            prefetch_floats(scales_of(keys, size), 2 * BLOCK_SIZE)
    return of_values + num_blocks * count


@jit
def _locate(pieces: Longs, group: int) -> tuple[Stored, Bytes, int]:
    return as_stored(pieces[group]), as_bytes(pieces[group + _PIECES_AHEAD]), STEP_BYTES


_times = product(_locate, scattered=True)


@jit
def _mask(scores: Floats, count: int, start: int, end: int) -> None:
    """Of `count` keys, a row sees `start` up to `end`."""
    for i in range(0, min(start, count), LANES):
        store(scores + i, where(lane_numbers() < start - i, -math.inf, load(scores + i)))
    for i in range(max(end, 0) // LANES * LANES, count, LANES):
        store(scores + i, where(lane_numbers() < end - i, load(scores + i), -math.inf))


@jit
def _softmax(a: Attend, summaries: Floats, rows: int, num_blocks: int, scratch: Floats) -> None:
    """Scores to weights. Rows are the inner loop, because they do not wait for each other."""
    scale, size = splat(a.scale * LOG2_E), _summary_size(a)
    peaks = summaries + padded(a.head_size)
    for row in range(rows):
        best = splat(NO_SCORE)
        for block in range(num_blocks):
            scores = scratch + row * CHUNK + block * BLOCK_SIZE
            of_block = load(scores)
            for i in range(LANES, BLOCK_SIZE, LANES):
                of_block = maximum(of_block, load(scores + i))
            best = maximum(of_block, best)
        store(peaks + row * size, scale * largest(best))
        store(peaks + row * size + LANES, 0.0)
    for block in range(num_blocks):
        for row in range(rows):
            scores = scratch + row * CHUNK + block * BLOCK_SIZE
            weights = as_operands(scratch + WEIGHTS) + block * STRIP_GROUP + row * GROUP
            shift, sums = 0.0 - load(peaks + row * size), load(peaks + row * size + LANES)
            for i in range(0, BLOCK_SIZE, LANES):
                values = _weight_exp2(fma(load(scores + i), scale, shift))
                sums += values
                if QUANTIZED:
                    values *= load(scratch + VALUE_SCALES + block * BLOCK_SIZE + i)
                store(weights + i, values)
            store(peaks + row * size + LANES, sums)


@jit
def _summarize(
    a: Attend,
    summaries: Floats,
    strip: Strip,
    queries: Operands,
    chunk: int,
    pieces: Longs,
    scratch: Floats,
) -> None:
    size, summary_size = padded(a.head_size), _summary_size(a)
    scores, weights = scratch, as_operands(scratch + WEIGHTS)
    first_block, num_blocks = _first_block(strip, chunk), _num_blocks(strip, chunk)

    for block in range(num_blocks):
        keys = as_stored(pieces[0])
        for i in range(0, BLOCK_SIZE, PANEL):
            _times(
                strip.rows, (scores + block * BLOCK_SIZE + i, CHUNK, queries, size // GROUP, pieces)
            )
            pieces += size // GROUP
        if QUANTIZED:
            scales = scales_of(keys, size)
            for i in range(0, BLOCK_SIZE, LANES):
                at = block * BLOCK_SIZE + i
                store(scratch + VALUE_SCALES + at, load(scales + BLOCK_SIZE + i))
                for row in range(strip.rows):
                    out = scores + row * CHUNK + at
                    store(out, load(out) * load(scales + i))

    offset = first_block * BLOCK_SIZE
    sees_all = offset + CHUNK <= strip.first_position and strip.end - offset <= a.window
    for row in range(0 if sees_all and not a.adjust_scores else strip.rows):
        token, index = divmod(strip.first_row + row, a.group_size)
        position, of_row = strip.first_position + token, scores + row * CHUNK
        if a.adjust_scores:
            head, settings = strip.head * a.group_size + index, address_of(a.adjustments)
            call_address(a.adjust_scores, settings, address_of(of_row), head, offset - position)
        start, end = visible(a, strip.sequence, position)
        _mask(of_row, num_blocks * BLOCK_SIZE, start - offset, end - offset)
    _softmax(a, summaries, strip.rows, num_blocks, scratch)

    for i in range(0, size, PANEL):
        _times(strip.rows, (summaries + i, summary_size, weights, num_blocks, pieces))
        pieces += num_blocks


@jit
def _merge(a: Attend, merged: Floats, summaries: Floats, rows: int) -> None:
    size = padded(a.head_size)
    for row in range(rows):
        old, new = merged + row * _summary_size(a), summaries + row * _summary_size(a)
        peak = maximum(load(old + size), load(new + size))
        old_share, new_share = exp2(load(old + size) - peak), exp2(load(new + size) - peak)
        for i in range(0, _summary_size(a), LANES):
            store(old + i, fma(load(old + i), old_share, load(new + i) * new_share))
        store(old + size, peak)


@jit
def _finish(a: Attend, strip: Strip, merged: Floats) -> None:
    for row in range(strip.rows):
        summary = merged + row * _summary_size(a)
        token, column = _place(a, strip, row)
        scale = 1 / total(load(summary + padded(a.head_size) + LANES))
        for i in range(0, a.head_size, LANES):
            store_some(a.out[token] + column + i, a.head_size - i, load(summary + i) * scale)


@jit
def _prefetch_rows(a: Attend, unit: Unit, following: Unit) -> None:
    for row in range(0 if unit.is_pack else unit.strip.rows):
        token, column = _place(a, unit.strip, row)
        claim_floats(a.out[token] + column, a.head_size)
    for row in range(0 if following.is_pack else following.strip.rows):
        token, column = _place(a, following.strip, row)
        prefetch_floats(a.query[token] + column, a.head_size)


@jit
def _gather_queries(a: Attend, queries: Operands, unit: Unit) -> None:
    sequence = unit.strip.sequence
    while sequence != NONE:
        strip, sequence = member(a, unit, sequence)
        for row in range(strip.rows):
            token, column = _place(a, strip, row)
            for i in range(0, padded(a.head_size), LANES):
                values = load_some(a.query[token] + column + i, a.head_size - i, 0.0)
                store(queries + i // GROUP * STRIP_GROUP + i % GROUP, values)
            queries += GROUP


@jit
def _keep_for_merging(a: Attend, summaries: Floats, unit: Unit, chunk: int) -> None:
    sequence = unit.strip.sequence
    while sequence != NONE:
        strip, sequence = member(a, unit, sequence)
        kept, size = _split_summaries(a, strip, chunk), strip.rows * _summary_size(a)
        for i in range(0, size, LANES):
            store(kept + i, load(summaries + i))
        summaries += size


@jit
def _slot(a: Attend, scratch: Floats, index: int) -> tuple[Floats, Operands]:
    """Room for a strip's summaries, and for its queries."""
    room = TILE_ROWS * _summary_size(a)
    start = scratch + SUMMARIES + 2 * index * room
    return start, as_operands(start + room)


@jit
def _take_chunk(
    a: Attend, unit: Unit, chunk: int, following: Unit, slot: int, scratch: Floats
) -> None:
    """Merge one chunk into a unit's result, and prefetch the start of the next."""
    strip, (merged, queries) = unit.strip, _slot(a, scratch, slot)
    latest, spare = _slot(a, scratch, BAND)
    pieces, is_last = as_longs(spare), chunk + 1 == unit.end_chunk
    after = _list_pieces(a, pieces, strip, chunk)
    if is_last:
        after = _list_pieces(a, after, following.strip, following.first_chunk)
    else:
        after = _list_pieces(a, after, strip, chunk + 1)
    for i in range(_PIECES_AHEAD):
        after[i] = pieces[0]
    summaries = latest if chunk else merged
    _summarize(a, summaries, strip, queries, chunk, pieces, scratch)
    if a.plan[strip.sequence][FIRST_SUMMARY] != NONE:
        _keep_for_merging(a, summaries, unit, chunk)
        return
    if chunk:
        _merge(a, merged, latest, strip.rows)
    if is_last:
        _finish(a, strip, merged)


@kernel(plan)
def attend(a: Attend, first: int, end: int, scratch: Floats) -> None:
    following = unit_at(a, first)
    while first < end:
        top, size = following, band_size(following, end - first)
        first += size
        following = unit_at(a, min(first, end - 1))
        for slot in range(size):
            unit = in_band(a, top, slot)
            _gather_queries(a, _slot(a, scratch, slot)[1], unit)
            _prefetch_rows(a, unit, in_band(a, top, slot + 1) if slot + 1 < size else following)

        # With a window, the strips of a band start at different chunks.
        for position in range(
            unit.strip.start // CHUNK + unit.first_chunk, top.strip.start // CHUNK + top.end_chunk
        ):
            for slot in range(size):
                unit = in_band(a, top, slot)
                chunk = position - unit.strip.start // CHUNK
                if 0 <= chunk < unit.end_chunk:
                    _take_chunk(a, unit, chunk, following, slot, scratch)


def _plan_merges(a: MergeSplits, threads: int) -> Work:
    any_split = a.plan[a.sequences[0]][FIRST_SUMMARY] > 0
    return a.sequences[0] * a.num_kv_heads if any_split else 0, 4


@kernel(_plan_merges)
def merge_splits(a: MergeSplits, first: int, end: int, scratch: Floats) -> None:
    for unit in range(first, end):
        sequence, head = divmod(unit, a.num_kv_heads)
        if a.plan[sequence][FIRST_SUMMARY] != NONE:
            strip = strip_of(a, sequence, head, 0)
            merged = _split_summaries(a, strip, 0)
            for chunk in range(1, num_chunks(strip)):
                _merge(a, merged, _split_summaries(a, strip, chunk), strip.rows)
            _finish(a, strip, merged)
