"""How a step's attention is cut into units of work.

A strip's rows are (token, query head) pairs of one KV head, so that they share each read of it.
A sequence with few rows may be *split*: its chunks of keys are dealt out in parts, whose summaries
are merged afterwards. Such sequences whose first chunks are the same blocks form a *pack*, which
takes those chunks in one strip. Neighbouring strips of a longer prompt form a *band*, whose strips
take each chunk in turn while it is in the core's cache.
"""

from typing import NamedTuple

from hotshoe_cpu.calls import PLAN_COLUMNS, Attend
from hotshoe_cpu.geometry import BLOCK_SIZE, CHUNK
from hotshoe_cpu.kernels.functions import ceil_div
from hotshoe_cpu.simd.build import TILE_ROWS, jit
from hotshoe_cpu.simd.entry import Work

# The columns of the plan. The last three count only for a pack's leader, which is its first member.
FIRST_UNIT, PARTS, FIRST_SUMMARY, LEADER, NEXT_MEMBER, SHARED_CHUNKS, PACK_ROWS, PACK_PARTS = range(
    PLAN_COLUMNS
)
NONE = -1
BAND = 16
"""The most strips in one."""
_UNITS_PER_THREAD = 8
_LOOK_BACK = 32
"""Sequences to search for a pack to join."""


class Strip(NamedTuple):
    sequence: int
    head: int
    first_row: int
    """Among the sequence's rows for this head."""
    rows: int
    first_position: int
    """Of the sequence's first token in this step."""
    start: int
    """The keys that any of the rows sees."""
    end: int


class Unit(NamedTuple):
    strip: Strip
    first_chunk: int
    end_chunk: int
    is_pack: bool


@jit
def _num_rows(a: Attend, sequence: int) -> int:
    return int((a.query_starts[sequence + 1] - a.query_starts[sequence]) * a.group_size)


@jit
def visible(a: Attend, sequence: int, position: int) -> tuple[int, int]:
    end = a.context_lens[sequence] if a.bidirectional else position + 1
    return max(0, position + 1 - a.window), end


@jit
def strip_of(a: Attend, sequence: int, head: int, index: int) -> Strip:
    num_rows, first_row = _num_rows(a, sequence), index * TILE_ROWS
    rows = min(TILE_ROWS, num_rows - first_row)
    first_position = a.context_lens[sequence] - num_rows // a.group_size
    start = visible(a, sequence, first_position + first_row // a.group_size)[0]
    end = visible(a, sequence, first_position + (first_row + rows - 1) // a.group_size)[1]
    return Strip(sequence, head, first_row, rows, first_position, start, end)


@jit
def num_chunks(strip: Strip) -> int:
    return ceil_div(strip.end, CHUNK) - strip.start // CHUNK


@jit
def _num_summaries(a: Attend, sequence: int) -> int:
    return a.num_kv_heads * num_chunks(strip_of(a, sequence, 0, 0)) * _num_rows(a, sequence)


@jit
def _chunks_to_share(a: Attend, sequence: int) -> int:
    """Those whose scores are the same function of any row of any pack."""
    strip = strip_of(a, sequence, 0, 0)
    if a.adjust_scores or strip.rows == TILE_ROWS or strip.end + TILE_ROWS > a.window:
        return 0
    return strip.first_position // CHUNK


@jit
def _join(a: Attend, sequence: int, leader: int, most_chunks: int) -> bool:
    pack, own, rows = a.plan[leader], a.plan[sequence], _num_rows(a, sequence)
    if pack[PACK_ROWS] + rows > TILE_ROWS:
        return False
    same, most_blocks = 0, min(most_chunks, pack[SHARED_CHUNKS]) * CHUNK // BLOCK_SIZE
    while same < most_blocks and a.block_tables[leader][same] == a.block_tables[sequence][same]:
        same += 1
    shared = same * BLOCK_SIZE // CHUNK
    # A member that shares less shortens what all share.
    saved = pack[SHARED_CHUNKS] * (pack[PACK_ROWS] - _num_rows(a, leader))
    if shared * pack[PACK_ROWS] <= saved:
        return False
    own[LEADER], own[NEXT_MEMBER], pack[NEXT_MEMBER] = leader, pack[NEXT_MEMBER], sequence
    pack[SHARED_CHUNKS], pack[PACK_ROWS] = shared, pack[PACK_ROWS] + rows
    return True


@jit
def _form_packs(a: Attend) -> int:
    """Returns how many summaries that leaves for other splits."""
    spare = a.max_summaries
    for sequence in range(a.sequences[0]):
        own, most_chunks = a.plan[sequence], _chunks_to_share(a, sequence)
        own[LEADER], own[NEXT_MEMBER], own[SHARED_CHUNKS] = sequence, NONE, 0
        own[PACK_ROWS], needed = _num_rows(a, sequence), _num_summaries(a, sequence)
        if most_chunks and needed <= spare:
            spare -= needed
            for leader in range(sequence - 1, max(sequence - _LOOK_BACK, 0) - 1, -1):
                if _join(a, sequence, leader, most_chunks):
                    break
            else:
                own[SHARED_CHUNKS] = most_chunks
    for sequence in range(a.sequences[0]):
        own = a.plan[sequence]
        if own[SHARED_CHUNKS] and own[NEXT_MEMBER] == NONE:
            own[SHARED_CHUNKS], spare = 0, spare + _num_summaries(a, sequence)
    return spare


@jit
def _shared_chunks(a: Attend, sequence: int) -> int:
    return int(a.plan[a.plan[sequence][LEADER]][SHARED_CHUNKS])


def plan(a: Attend, threads: int) -> Work:
    num_sequences, num_strips = a.sequences[0], 0
    for sequence in range(num_sequences):
        num_strips += ceil_div(_num_rows(a, sequence), TILE_ROWS) * a.num_kv_heads
    wanted_parts = ceil_div(_UNITS_PER_THREAD * threads, max(num_strips, 1)) if threads > 1 else 1
    spare, units, summaries = _form_packs(a), 0, 0
    for sequence in range(num_sequences):
        own, num_rows = a.plan[sequence], _num_rows(a, sequence)
        shared, needed = _shared_chunks(a, sequence), _num_summaries(a, sequence)
        parts = min(wanted_parts, num_chunks(strip_of(a, sequence, 0, 0)) - shared)
        if shared or (parts > 1 and num_rows <= TILE_ROWS and needed <= spare):
            own[FIRST_SUMMARY], summaries = summaries, summaries + needed
            spare -= 0 if shared else needed
        else:
            own[FIRST_SUMMARY], parts = NONE, 1
        own[FIRST_UNIT], own[PARTS] = units, parts
        own[PACK_PARTS] = min(wanted_parts * own[PACK_ROWS], own[SHARED_CHUNKS])
        units += a.num_kv_heads * ceil_div(num_rows, TILE_ROWS) * (parts + own[PACK_PARTS])
    a.plan[num_sequences][FIRST_SUMMARY] = summaries
    # Within a run of units, each one can fetch the start of the next.
    return units, -min(max(units // (2 * _UNITS_PER_THREAD * threads), 1), BAND)


@jit
def _sequence_of(a: Attend, unit: int) -> int:
    low, high = 0, a.sequences[0]
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if a.plan[middle][FIRST_UNIT] <= unit else (low, middle)
    return low


@jit
def unit_at(a: Attend, unit: int) -> Unit:
    sequence = _sequence_of(a, unit)
    own, num_strips = a.plan[sequence], ceil_div(_num_rows(a, sequence), TILE_ROWS)
    index, part = divmod(unit - own[FIRST_UNIT], own[PARTS] + own[PACK_PARTS])
    # The strips with the most keys go first, so that the threads end together.
    strip = strip_of(a, sequence, index // num_strips, num_strips - 1 - index % num_strips)
    shared, is_pack = _shared_chunks(a, sequence), part < own[PACK_PARTS]
    first, count, parts = 0, shared, own[PACK_PARTS]
    if is_pack:
        rows = min(TILE_ROWS, own[PACK_ROWS])
        strip = Strip(sequence, strip.head, 0, rows, strip.first_position, 0, shared * CHUNK)
    else:
        first, count, part, parts = shared, num_chunks(strip) - shared, part - parts, own[PARTS]
    return Unit(strip, first + count * part // parts, first + count * (part + 1) // parts, is_pack)


@jit
def band_size(top: Unit, num_units: int) -> int:
    """How many of the `num_units` from `top` on are strips of its sequence and head."""
    return min(top.strip.first_row // TILE_ROWS + 1, num_units, BAND)


@jit
def in_band(a: Attend, top: Unit, slot: int) -> Unit:
    if not slot:
        return top
    strip = strip_of(a, top.strip.sequence, top.strip.head, top.strip.first_row // TILE_ROWS - slot)
    return Unit(strip, 0, num_chunks(strip), False)


@jit
def member(a: Attend, unit: Unit, sequence: int) -> tuple[Strip, int]:
    """One sequence's rows of a unit, and the sequence whose rows come next."""
    if unit.is_pack:
        return strip_of(a, sequence, unit.strip.head, 0), int(a.plan[sequence][NEXT_MEMBER])
    return unit.strip, NONE
