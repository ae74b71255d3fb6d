"""Grammars and allowed tokens, as a mask for each drawn token."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from functools import cached_property, partial
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import fill_next_token_bitmask_par
from numpy.typing import NDArray

from hotshoe.engine.sequence import Chunk, Pace, Sequence
from hotshoe.engine.slow_grammars import SLOW_SECONDS, SlowGrammars, time_mask
from hotshoe.messages import EngineRequest, ModelInfo
from hotshoe.spec.machine import usable_cores
from hotshoe.text.grammar import GrammarCompiler, matcher_error, vocabulary_of
from hotshoe.text.grammar.limits import MAX_COMPILE_STACK, MAX_MASK_SECONDS
from hotshoe.text.tokenizer import Tokenizer

_COMPILER_THREADS = 4
_MAX_MASK_THREADS = 8
# An engine that has only grammars to wait for must still notice new requests.
_PATIENCE_SECONDS = 0.002
# A step is late if it waits `SLOW_SECONDS`, and as long again for each so many masks.
_MASKS_PER_ALLOWANCE = 32
# After a late step, masks are timed one by one for this many, to find whose are slow.
_TIMED_STEPS = 64


class Masks(NamedTuple):
    rows: dict[Sequence, int]
    bits: NDArray[np.int32]
    """As `SampleBatch.masks`."""


NO_MASKS = Masks({}, np.empty((0, 0), np.int32))


class Constraints:
    def __init__(self, info: ModelInfo) -> None:
        self._info = info
        self._compiling: dict[int, Future[LLMatcher]] = {}
        self._shared = WeakValueDictionary[tuple[int, str], Future[LLMatcher]]()
        self._compiler: GrammarCompiler | None = None
        self._compiler_lock = threading.Lock()
        self._paces = WeakValueDictionary[tuple[int, str], Pace]()
        self._timed_steps_left = 0
        self._num_words = -(-info.vocab_size // 32)
        self._num_threads = min(max(usable_cores() // 2, 1), _MAX_MASK_THREADS)
        # No pool starts a thread until it is given work.
        self._compiler_threads = ThreadPoolExecutor(_COMPILER_THREADS, "hotshoe-grammars")
        self._mask_thread = ThreadPoolExecutor(1, "hotshoe-masks")
        self._timing_threads = ThreadPoolExecutor(self._num_threads, "hotshoe-timed-masks")
        self.slow_grammars = SlowGrammars(self._num_threads, self._num_words, self._compile)

    @property
    def compiling(self) -> Iterable[int]:
        """The ids of the requests whose sequences may not run yet."""
        return self._compiling.keys()

    def add(self, request: EngineRequest, sequences: Iterable[Sequence]) -> None:
        if token_ids := request.params.allowed_token_ids:
            allowed = np.zeros(32 * self._num_words, bool)
            allowed[token_ids] = True
            mask = np.packbits(allowed, bitorder="little").view("<i4")
            for sequence in sequences:
                sequence.allowed = mask
        if structured := request.params.structured_outputs:
            assert structured.grammar is not None, "the front end turns every kind into Lark"
            group = request.request_id if request.group is None else request.group
            self._compiling[request.request_id] = self._start_compiling(group, structured.grammar)
            pace = self._paces.setdefault((group, structured.grammar), Pace())
            for sequence in sequences:
                sequence.pace = pace

    def cancel(self, request_id: int) -> None:
        future = self._compiling.pop(request_id, None)
        if future and future not in self._compiling.values():
            future.cancel()

    def take_compiled(self, idle: bool) -> Iterator[tuple[int, LLMatcher | str]]:
        """Each request whose grammar is ready, with its matcher or the reason that it has none."""
        if idle and self._compiling:
            wait(self._compiling.values(), _PATIENCE_SECONDS, FIRST_COMPLETED)
        for request_id in [key for key, future in self._compiling.items() if future.done()]:
            future = self._compiling.pop(request_id)
            yield request_id, str(error) if (error := future.exception()) else future.result()

    def start_masks(self, chunks: list[Chunk], in_background: bool) -> Callable[[], Masks]:
        """The result gives the masks of the tokens that `chunks` draw.

        Their sequences' latest tokens must be known by then or, `in_background`, by now.
        """
        drawing = [
            sequence
            for chunk in chunks
            if ((sequence := chunk.sequence).matcher or sequence.allowed is not None)
            and chunk.end == len(sequence.token_ids)
        ]
        if not drawing:
            return lambda: NO_MASKS
        if in_background and any(sequence.matcher for sequence in drawing):
            return partial(self._waited_for, self._mask_thread.submit(self._masks, drawing).result)
        return partial(self._waited_for, partial(self._masks, drawing))

    def close(self) -> None:
        self._compiler_threads.shutdown(wait=False, cancel_futures=True)
        self._mask_thread.shutdown()
        self._timing_threads.shutdown()
        self.slow_grammars.close()

    def _start_compiling(self, group: int, lark: str) -> Future[LLMatcher]:
        """Only a group shares its matcher: copies share a lexer, and fail together if it does."""
        future = self._shared.get((group, lark))
        if future is None or future.cancelled():
            # The pool may start a thread, which needs room for whatever passed the front end.
            usual_stack = threading.stack_size(2 * MAX_COMPILE_STACK)
            future = self._shared[group, lark] = self._compiler_threads.submit(self._compile, lark)
            threading.stack_size(usual_stack)
        return future

    def _compile(self, lark: str) -> LLMatcher:
        with self._compiler_lock:
            if self._compiler is None:
                tokenizer = Tokenizer(self._info.tokenizer.definition)
                self._compiler = GrammarCompiler(vocabulary_of(self._info, tokenizer))
        return self._compiler.compile(lark)

    @cached_property
    def _executor(self) -> LLExecutor:
        return LLExecutor(self._num_threads)

    def _waited_for(self, fetch: Callable[[], Masks]) -> Masks:
        started, masks = time.perf_counter(), fetch()
        allowance = SLOW_SECONDS * (1 + len(masks.rows) / _MASKS_PER_ALLOWANCE)
        if time.perf_counter() - started > allowance:
            self._timed_steps_left = _TIMED_STEPS
        return masks

    def _masks(self, sequences: list[Sequence]) -> Masks:
        bits = np.empty((len(sequences), self._num_words), np.int32)
        matchers = []
        for row, sequence in enumerate(sequences):
            if (matcher := sequence.matcher) and sequence.early_mask is None:
                for token_id in sequence.take_unmatched_tokens():
                    matcher.consume_token(token_id)
                matchers.append((matcher, row))
        if self._timed_steps_left:
            self._timed_steps_left -= 1
            timed = partial(time_mask, num_words=self._num_words)
            list(self._timing_threads.map(timed, [sequences[row] for _, row in matchers]))
        elif matchers:
            fill_next_token_bitmask_par(self._executor, matchers, bits)
        for row, sequence in enumerate(sequences):
            if sequence.allowed is not None:
                bits[row] = sequence.allowed
                continue
            if sequence.early_mask is not None:
                bits[row], sequence.early_mask = sequence.early_mask, None
            if grammar_failure(sequence):
                bits[row] = 0  # llguidance allows an EOS, which would pass for a whole reply.
            elif sequence.num_output_tokens < sequence.params.min_tokens:
                _ban_unless_last(bits[row], sequence.stop_token_ids)
            elif sequence.params.ignore_eos:
                _ban_unless_last(bits[row], self._info.eos_token_ids)
        return Masks({sequence: row for row, sequence in enumerate(sequences)}, bits)


def grammar_failure(sequence: Sequence) -> str | None:
    if sequence.mask_seconds > MAX_MASK_SECONDS:
        reason = f"one token's mask took over {MAX_MASK_SECONDS} s of CPU time"
    elif sequence.matcher and sequence.matcher.is_error():
        reason = matcher_error(sequence.matcher)
    else:
        return None
    return f"the structured output cannot be continued ({reason}): simplify its schema or grammar"


def _ban_unless_last(mask: NDArray[np.int32], token_ids: Iterable[int]) -> None:
    """A reply that its grammar cannot extend ends, however much more was asked for."""
    words = mask.view(np.uint32).data
    allowed = [i for i in token_ids if i < 32 * len(words) and words[i // 32] >> i % 32 & 1]
    if allowed:
        before = mask.copy()
        for token_id in allowed:
            words[token_id // 32] ^= 1 << token_id % 32
        if not mask.any():
            mask[:] = before
