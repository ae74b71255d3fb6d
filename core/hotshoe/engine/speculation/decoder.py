"""Steps that also run guesses, and keep those that were right."""

from collections.abc import Callable, Iterator
from functools import partial
from time import perf_counter

from torch import Tensor

from hotshoe.engine.constraints import Constraints, Masks
from hotshoe.engine.decoder import Decoder
from hotshoe.engine.progress import advance, expect_tokens
from hotshoe.engine.runner import Runner
from hotshoe.engine.sampler import Drawn, Sampler
from hotshoe.engine.sequence import Chunk, Sequence
from hotshoe.engine.speculation.drafter import Drafter
from hotshoe.engine.stepper import Pending
from hotshoe.messages import EngineOutput


class SpeculativeDecoder(Decoder):
    """A guess is right if it is the token that is drawn. Its logits then give the next draw."""

    def __init__(
        self,
        runner: Runner,
        sampler: Sampler,
        constraints: Constraints,
        asynchronous: bool,
        drafter: Drafter,
    ) -> None:
        super().__init__(runner, sampler, constraints, asynchronous)
        self._drafter = drafter

    def launch(self, chunks: list[Chunk], overlapped: bool) -> Callable[[], Pending]:
        if not self._drafter.suits(chunks):
            return super().launch(chunks, overlapped)
        # Guessing needs the latest tokens, so it costs an asynchronous device its overlap.
        if self._asynchronous and (overlapped or not self._drafter.is_hopeful(chunks)):
            fetch = super().launch(chunks, overlapped)
            self._drafter.costs.grow_older()
            if overlapped and self._drafter.is_hopeful(chunks):
                return lambda: fetch()._replace(urgent=True)
            return fetch
        masks = self._constraints.start_masks(chunks, in_background=not self._asynchronous)
        widened = self._drafter.widen(chunks)
        started = perf_counter()
        logits = self._runner.run(widened)
        return lambda: Pending(
            partial(self._verify, logits, chunks, widened, masks(), started), urgent=True
        )

    def count_guesses(self) -> tuple[int, int]:
        return self._drafter.num_guesses, self._drafter.num_right_guesses

    def restart(self) -> None:
        self._drafter.restart()

    def _verify(
        self,
        logits: Tensor,
        chunks: list[Chunk],
        widened: list[Chunk],
        masks: Masks,
        started: float,
    ) -> Iterator[EngineOutput]:
        results, row = self._sampler.start(logits, widened, masks).result(), 0
        for chunk, wide in zip(chunks, widened, strict=True):
            sequence, first, row = chunk.sequence, row, row + len(chunk.outputs)
            yield from _take(chunk, results[first:row])
            for offset, guess in enumerate(wide.guesses):
                at = chunk.end + offset
                if sequence.is_dropped or sequence.token_ids[at] != guess:
                    break
                self._drafter.accept(sequence, at)
                one, own = Chunk(sequence, at, at + 1, range(at, at + 1)), row + offset
                if _is_steered(sequence):
                    yield from _take(one, self._redraw(logits[own : own + 1], one))
                else:
                    yield from _take(one, [results[own]])
            row += len(wide.guesses)
        self._drafter.costs.note_step(widened, perf_counter() - started)

    def _redraw(self, logits: Tensor, chunk: Chunk) -> list[Drawn]:
        masks = self._constraints.start_masks([chunk], in_background=False)
        return self._sampler.start(logits, [chunk], masks()).result()


def _is_steered(sequence: Sequence) -> bool:
    """Its edits and masks follow from its tokens, so a draw made ahead of them does not hold."""
    return bool(sequence.editor or sequence.matcher or sequence.allowed is not None)


def _take(chunk: Chunk, results: list[Drawn]) -> Iterator[EngineOutput]:
    expect_tokens([chunk])
    if output := advance(chunk, results):
        yield output
