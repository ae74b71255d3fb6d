"""One token budget a step. Prefill and decode are the same thing, but for who goes first."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

from hotshoe.engine.blocks import BlockPool
from hotshoe.engine.capacity import StepLimits
from hotshoe.engine.queue import WaitingQueue
from hotshoe.engine.sequence import Chunk, Sequence
from hotshoe.engine.supplier import Supplier

_PIECES_BESIDE_STREAMS = 8
"""Someone who is reading a reply waits for at most an eighth of a full step's prompts."""


@dataclass
class _Batch:
    tokens_left: int
    outputs_left: int
    chunks: list[Chunk] = field(default_factory=list)

    @property
    def full(self) -> bool:
        return not (self.tokens_left and self.outputs_left)

    def add(self, sequence: Sequence, most_tokens: int, most_outputs: int) -> Chunk:
        start, first_wanted = sequence.num_computed_tokens, sequence.first_wanted_position
        end = min(len(sequence.token_ids), start + most_tokens, first_wanted + most_outputs)
        chunk = Chunk(sequence, start, end, range(first_wanted, end))
        self.chunks.append(chunk)
        self.tokens_left -= end - start
        self.outputs_left -= len(chunk.outputs)
        return chunk


class Scheduler:
    def __init__(
        self, blocks: BlockPool, limits: StepLimits, suppliers: Collection[Supplier]
    ) -> None:
        self.blocks = blocks
        self.suppliers = suppliers
        self.waiting = WaitingQueue()
        self.running: list[Sequence] = []
        self.num_preemptions = 0
        self._limits = limits
        self._shares: Counter[int] = Counter()
        """Running sequences, by group."""

    def schedule(self) -> list[Chunk]:
        # Nothing is preempted once the batch has begun: its blocks are offered as prefixes at once.
        self._extend_running()
        self._make_room_for_small_group()
        batch = _Batch(self._limits.tokens, self._limits.outputs)
        prompts = []
        for sequence in self.running:
            if (num_tokens := sequence.num_new_tokens) == 1:
                self.blocks.offer_prefix(sequence, batch.add(sequence, 1, 1).end)
            elif num_tokens:
                prompts.append(sequence)
        if any(chunk.sequence.request.streamed for chunk in batch.chunks):
            # Beside many decoding sequences, a smaller piece would shorten the step by little.
            piece = max(self._limits.tokens // _PIECES_BESIDE_STREAMS, 2 * len(batch.chunks))
            batch.tokens_left = min(batch.tokens_left, piece)
        self._add_prompts(batch, prompts)
        return batch.chunks

    def add(self, sequence: Sequence) -> None:
        self.waiting.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.waiting:
            self.waiting.remove(sequence)
        else:
            self._stop(sequence)

    def next_waiting(self) -> Sequence | None:
        """The oldest of those whose group has the fewest running."""
        passed = []
        for sequence in self._startable(self.waiting.oldest_heads):
            if sequence.group not in self._shares:
                return sequence
            passed.append(sequence)
        return min(passed, key=lambda sequence: self._shares[sequence.group], default=None)

    def restart(self) -> None:
        """Begin every sequence again on an empty cache."""
        self.blocks.reset()
        for sequence in reversed(self.running):
            self.waiting.add(sequence, first=True)
        self.running.clear()
        self._shares.clear()
        for sequence in self.waiting:
            sequence.forget_cache()
            del sequence.token_ids[sequence.num_known_tokens :]

    def _extend_running(self) -> None:
        index = 0
        while index < len(self.running):
            if (sequence := self.running[index]).is_stale:
                self._preempt(sequence)
            elif self.blocks.extend(sequence):
                index += 1
            else:
                self._preempt(self.running[-1])

    def _make_room_for_small_group(self) -> None:
        """One request's many sequences give way to another's first."""
        if not self.running or not (newcomer := self.next_waiting()):
            return
        while True:
            group, share = self._shares.most_common(1)[0]
            if share < self._shares[newcomer.group] + 2 or self._has_room(newcomer):
                return
            self._preempt(next(s for s in reversed(self.running) if s.group == group))

    def _add_prompts(self, batch: _Batch, prompts: list[Sequence]) -> None:
        """Oldest first. But one that would fill the step shares it with much shorter ones."""
        admitting = True
        while not batch.full:
            newcomer = self.next_waiting() if admitting and self._has_seat() else None
            candidates = [*prompts, newcomer] if newcomer else prompts
            if not (oldest := min(candidates, key=lambda s: s.arrival, default=None)):
                return
            if oldest is not newcomer:
                prompts.remove(oldest)
            elif not self._admit(oldest):
                # Or later and smaller prompts could keep it waiting for ever.
                admitting = False
                continue
            num_outputs = len(oldest.token_ids) - oldest.first_wanted_position
            if oldest.num_new_tokens > batch.tokens_left or num_outputs > batch.outputs_left:
                self._add_short_prompts(batch, prompts, oldest.num_new_tokens // 2, admitting)
            chunk = batch.add(oldest, batch.tokens_left, batch.outputs_left)
            self.blocks.offer_prefix(oldest, chunk.end)

    def _add_short_prompts(
        self, batch: _Batch, prompts: list[Sequence], longest: int, admitting: bool
    ) -> None:
        """Shortest first, in up to half of what is left of the step."""
        sizes = {sequence: sequence.num_new_tokens for sequence in prompts}
        if admitting and self._has_seat():
            heads = self._startable(self.waiting.oldest_heads)
            sizes |= {head: self.blocks.count_uncached(head) for head in heads}
        tokens_kept, outputs_kept = -(-batch.tokens_left // 2), -(-batch.outputs_left // 2)
        for sequence in sorted(sizes, key=sizes.__getitem__):
            room = batch.tokens_left - tokens_kept, batch.outputs_left - outputs_kept
            if sizes[sequence] > longest or not all(room):
                return
            if sequence not in self.waiting:
                prompts.remove(sequence)
            elif not (self._has_seat() and self._admit(sequence)):
                continue
            self.blocks.offer_prefix(sequence, batch.add(sequence, *room).end)

    def _startable(self, sequences: Iterable[Sequence]) -> Iterator[Sequence]:
        return filter(self._may_start, sequences)

    def _may_start(self, sequence: Sequence) -> bool:
        return all(supplier.may_start(sequence) for supplier in self.suppliers)

    def _has_seat(self) -> bool:
        return len(self.running) < self._limits.sequences

    def _has_room(self, sequence: Sequence) -> bool:
        return self._has_seat() and self.blocks.can_admit(sequence)

    def _admit(self, sequence: Sequence) -> bool:
        # Asked again, as another's admission may have evicted a prefix that a supplier counted on.
        if not (self._may_start(sequence) and self.blocks.admit(sequence)):
            return False
        self.waiting.remove(sequence)
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = sequence.num_computed_tokens
        self.running.append(sequence)
        self._shares[sequence.group] += 1
        for supplier in self.suppliers:
            supplier.note_start(sequence)
        return True

    def _preempt(self, sequence: Sequence) -> None:
        self._stop(sequence)
        self.waiting.add(sequence, first=True)
        self.num_preemptions += 1

    def _stop(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.blocks.release(sequence)
        self._shares[sequence.group] -= 1
        if not self._shares[sequence.group]:
            del self._shares[sequence.group]
