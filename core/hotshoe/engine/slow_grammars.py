"""Grammars whose masks take too long for a step to wait for.

llguidance's limits count a parser's items, not its work, and none tells an ambiguous grammar from
a large schema. So a slow one is not refused: its sequences sit out until their masks are ready.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from functools import cached_property

import numpy as np
from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import fill_next_token_bitmask

from hotshoe.engine.queue import WaitingQueue
from hotshoe.engine.sequence import Pace, Sequence
from hotshoe.engine.supplier import Supplier

SLOW_SECONDS = 0.003
"""A grammar is slow while its masks average more CPU time than this."""
_NEWEST_WEIGHT = 0.25
# After this long, a grammar gives its thread to the next.
_TURN_SECONDS = 0.25
_IDLE_WAIT_SECONDS = 0.002


def time_mask(sequence: Sequence, num_words: int) -> None:
    """Compute its `early_mask`, and judge its grammar by how long that took."""
    assert sequence.matcher
    bits, started = np.empty((1, num_words), np.int32), time.thread_time()
    fill_next_token_bitmask(sequence.matcher, bits)
    sequence.early_mask, sequence.mask_seconds = bits[0], time.thread_time() - started
    pace = sequence.pace
    pace.seconds += _NEWEST_WEIGHT * (sequence.mask_seconds - pace.seconds)
    pace.is_slow = pace.seconds > SLOW_SECONDS


class SlowGrammars(Supplier):
    def __init__(
        self, num_threads: int, num_words: int, compile_lark: Callable[[str], LLMatcher]
    ) -> None:
        self._num_threads = num_threads
        self._num_words = num_words
        self._compile = compile_lark
        self._threads = ThreadPoolExecutor(num_threads, "hotshoe-slow-masks")
        self._turns: dict[Pace, Future[None]] = {}

    def advance(self, running: list[Sequence], waiting: WaitingQueue) -> Mapping[Sequence, str]:
        """Hold each slow grammar that lacks a mask, and no other."""
        if self._turns and all(sequence.pace.is_held for sequence in running):
            wait(self._turns.values(), _IDLE_WAIT_SECONDS, FIRST_COMPLETED)
        for pace in [pace for pace, turn in self._turns.items() if turn.done()]:
            pace.is_held = False
            self._turns.pop(pace).result()
        lacking = defaultdict(list)
        for sequence in running:
            if (pace := sequence.pace).is_slow and not pace.is_held and sequence.early_mask is None:
                lacking[pace].append(sequence)
        for pace, sequences in lacking.items():
            # One whose latest token is still being drawn is left for the next turn.
            ready = [each for each in sequences if each.num_known_tokens == len(each.token_ids)]
            self._turns[pace] = self._threads.submit(self._take_turn, ready)
            pace.is_held = True
        return {}

    def may_start(self, sequence: Sequence) -> bool:
        return not sequence.pace.is_held

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _take_turn(self, sequences: list[Sequence]) -> None:
        deadline = time.monotonic() + _TURN_SECONDS
        for sequence in sequences:
            assert sequence.matcher
            for token_id in sequence.take_unmatched_tokens():
                # llguidance lets go of the GIL only if it is given two matchers or more.
                pairs = [(sequence.matcher, token_id), (self._filler.deep_copy(), token_id)]
                self._executor.consume_token_par(pairs)
            time_mask(sequence, self._num_words)
            if time.monotonic() > deadline:
                return

    @cached_property
    def _executor(self) -> LLExecutor:
        return LLExecutor(self._num_threads)

    @cached_property
    def _filler(self) -> LLMatcher:
        return self._compile('start: ""')
