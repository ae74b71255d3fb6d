"""Walks a program with any number of threads, and no Python.

Threads claim shares of a phase from one counter. Whoever finishes its last share plans and opens
the next phase, so nobody ever waits for a thread that holds no work.
"""

from hotshoe_cpu.calls import Longs
from hotshoe_cpu.pool_state import (
    ARGUMENTS,
    GRAIN,
    LENGTH,
    NUM_SHARES,
    NUM_THREADS,
    PHASE,
    PLAN,
    RUN,
    RUNNING,
    UNCLAIMED,
    UNFINISHED,
    UNITS,
)
from hotshoe_cpu.simd.build import jit
from hotshoe_cpu.simd.entry import export
from hotshoe_cpu.simd.pointer import (
    address_of,
    as_longs,
    atomic_decrement,
    atomic_load,
    atomic_store,
    call_address,
    pause,
    prefetch,
    yield_core,
)

# Tens of microseconds of spinning, then milliseconds of offering the core to others: enough to
# outlast the Python between two steps.
SPINS = 1000
YIELDS = 5000


@jit
def _share(index: int, units: int, grain: int, threads: int) -> tuple[int, int, int]:
    """The units of one share, and the number of shares.

    Each round deals a part of what is left evenly: long runs of memory first, and small pieces to
    level the threads at the end. The first deals only half, in case some cores are slower, and the
    others three quarters, because each share starts with cold caches.
    """
    if grain < 0:
        return index * -grain, min((index + 1) * -grain, units), (units - grain - 1) // -grain
    first = end = dealt = count = 0
    while dealt < units:
        size = units - dealt
        if size > threads * grain:
            size = max(size * (3 if dealt else 2) // 4, threads * grain)
        parts = min(threads, (size + grain - 1) // grain)
        if count <= index < count + parts:
            first = dealt + size * (index - count) // parts
            end = dealt + size * (index - count + 1) // parts
        dealt, count = dealt + size, count + parts
    return first, end, count


@jit
def _open_next(state: Longs, phase: Longs, scratch: int) -> None:
    threads, work = state[NUM_THREADS], as_longs(scratch)
    while phase[PLAN]:
        # The weights have pushed the program out of cache since the last step.
        for word in range(32, 96, 8):
            prefetch(phase + word)
        call_address(phase[PLAN], address_of(phase + ARGUMENTS), threads, scratch, 0)
        units, grain = work[0], work[1]
        if threads > 1 and units > abs(grain):
            count = _share(0, units, grain, threads)[2]
            state[UNFINISHED], state[NUM_SHARES] = count, count
            state[UNITS], state[GRAIN], state[PHASE] = units, grain, address_of(phase)
            atomic_store(state + UNCLAIMED, count)
            return
        if units:
            call_address(phase[RUN], address_of(phase + ARGUMENTS), 0, units, scratch)
        phase += phase[LENGTH]
    atomic_store(state + RUNNING, 0)


@jit
def _run_a_share(state: Longs, scratch: int) -> bool:
    if atomic_load(state + UNCLAIMED) <= 0:
        return False
    unclaimed = atomic_decrement(state + UNCLAIMED)
    if unclaimed <= 0:
        return False
    # The phase cannot change until this share is finished.
    phase, index = as_longs(state[PHASE]), state[NUM_SHARES] - unclaimed
    first, end, _ = _share(index, state[UNITS], state[GRAIN], state[NUM_THREADS])
    call_address(phase[RUN], address_of(phase + ARGUMENTS), first, end, scratch)
    # Not `== 1`: Numba's host pass would make that an x86 intrinsic, which cannot cross-compile.
    if atomic_decrement(state + UNFINISHED) <= 1:
        _open_next(state, phase + phase[LENGTH], scratch)
    return True


def work(state_address: int, program: int, scratch: int) -> None:
    """With a program, start it and return when it is done. Without, help until long idle."""
    state, idle = as_longs(state_address), 0
    if program:
        atomic_store(state + RUNNING, 1)
        _open_next(state, as_longs(program), scratch)
    while atomic_load(state + RUNNING) or (not program and idle < SPINS + YIELDS):
        idle = 0 if _run_a_share(state, scratch) else idle + 1
        if idle > SPINS:
            yield_core()
        elif idle:
            pause()


export("work", work)
