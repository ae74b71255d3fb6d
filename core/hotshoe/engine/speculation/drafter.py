"""Chooses the guesses that raise a step's expected tokens a second."""

import heapq
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice, takewhile
from time import perf_counter
from typing import NamedTuple
from weakref import WeakKeyDictionary

from hotshoe.engine.loading import LoadedModel
from hotshoe.engine.sequence import Chunk, Sequence, count_tokens
from hotshoe.engine.speculation.costs import Costs
from hotshoe.engine.speculation.draft_model import DraftModel
from hotshoe.engine.speculation.lookup import Lookup
from hotshoe.engine.speculation.trust import Trust

MOST_REAL_TOKENS = 16
"""A larger step is bound by arithmetic, where a guess costs as much as it could save."""
_MOST_GUESSES = 24
_SURE = 0.7
"""With a lookup this likely to be right, the draft model has little to add."""
_WORTH_OVERLAP = 0.5
"""Tokens that a lookup must promise each sequence, for an asynchronous device to wait for it."""


class Guess(NamedTuple):
    token_id: int
    chance: float
    """That it and all before it are right."""


@dataclass
class _Draft:
    trust: Trust
    looked_up: list[Guess]
    """Empty once the draft model has gone another way."""
    guesses: list[Guess] = field(default_factory=list)

    @property
    def chance(self) -> float:
        return self.guesses[-1].chance if self.guesses else 1.0

    def add(self, token_id: int, confidence: float) -> float:
        depth = len(self.guesses)
        if not (depth < len(self.looked_up) and self.looked_up[depth].token_id == token_id):
            self.looked_up = []
        chance = self.chance * self.trust.rate(token_id, confidence)
        self.guesses.append(Guess(token_id, chance))
        return chance

    def with_lookup(self) -> list[Guess]:
        """Where the two have agreed so far, the lookup goes on for free."""
        if not (self.guesses and self.looked_up):
            return self.guesses or self.looked_up
        last, *rest = self.looked_up[len(self.guesses) - 1 :]
        scale = self.chance / last.chance
        return self.guesses + [Guess(token_id, chance * scale) for token_id, chance in rest]


class Drafter:
    def __init__(self, target: LoadedModel, model: DraftModel | None) -> None:
        self.costs = Costs()
        self.num_guesses = self.num_right_guesses = 0
        self._max_rows = target.limits.outputs
        self._vocab_size = target.info.vocab_size
        self._blocks = target.blocks
        self._model = model
        self._lookups = WeakKeyDictionary[Sequence, Lookup]()
        self._trusts = WeakKeyDictionary[Sequence, Trust]()

    def suits(self, chunks: list[Chunk]) -> bool:
        is_small = len(chunks) <= MOST_REAL_TOKENS and count_tokens(chunks) <= MOST_REAL_TOKENS
        return is_small and any(_guessable(chunks))

    def is_hopeful(self, chunks: list[Chunk]) -> bool:
        """Whether guesses look worth waiting for. The latest tokens need not be known."""
        num_rows = count_tokens(chunks)
        lines = self._look_up(chunks, num_rows)
        promised = sum(guess.chance for line in lines.values() for guess in line)
        if promised >= _WORTH_OVERLAP * len(chunks):
            return True
        rate = num_rows / self.costs.step(num_rows)
        return bool(self._model and self._worth_a_step(self._begin_drafts(lines), rate))

    def widen(self, chunks: list[Chunk]) -> list[Chunk]:
        """The same chunks, with guesses at their ends."""
        num_rows = count_tokens(chunks)
        lines = self._look_up(chunks, num_rows)
        seconds_spent = self._draft(self._model, lines, num_rows) if self._model else 0
        chosen = self._choose(lines, num_rows, seconds_spent)
        return [self._widen(chunk, chosen[chunk.sequence]) for chunk in chunks]

    def accept(self, sequence: Sequence, position: int) -> None:
        self.num_right_guesses += 1
        self._blocks.offer_prefix(sequence, position + 1)

    def restart(self) -> None:
        if self._model:
            self._model.restart()

    def _room(self, num_rows: int) -> int:
        return min(_MOST_GUESSES, self._max_rows - num_rows)

    def _look_up(self, chunks: list[Chunk], num_rows: int) -> dict[Sequence, list[Guess]]:
        least_chance = num_rows * self.costs.row / self.costs.step(num_rows)
        lines = {}
        for sequence in _guessable(chunks):
            token_ids = sequence.known_token_ids
            if not (lookup := self._lookups.get(sequence)):
                lookup = self._lookups[sequence] = Lookup(token_ids)
            lookup.catch_up(token_ids)
            guesses = map(Guess._make, islice(lookup.guesses(), self._room(num_rows)))
            lines[sequence] = list(takewhile(lambda guess: guess.chance > least_chance, guesses))
        return lines

    def _begin_drafts(self, lines: dict[Sequence, list[Guess]]) -> dict[Sequence, _Draft]:
        drafts = {}
        for sequence, line in lines.items():
            # A first token never waits for the draft model to read the prompt.
            if sequence.num_output_tokens and not (line and line[0].chance > _SURE):
                if not (trust := self._trusts.get(sequence)):
                    trust = self._trusts[sequence] = Trust()
                trust.catch_up(sequence.known_token_ids)
                drafts[sequence] = _Draft(trust, line)
        return drafts

    def _worth_a_step(self, drafts: dict[Sequence, _Draft], rate: float) -> list[Sequence]:
        """Those to draft one more token for, if the time would bring more than `rate` gives."""
        gains = {
            sequence: gain
            for sequence, draft in drafts.items()
            if len(draft.guesses) < sequence.num_tokens_to_guess
            and (gain := draft.chance * draft.trust.hope - rate * self.costs.row) > 0
        }
        return list(gains) if sum(gains.values()) > rate * self.costs.draft else []

    def _draft(self, model: DraftModel, lines: dict[Sequence, list[Guess]], num_rows: int) -> float:
        """Improve on the looked-up `lines`. Returns the usual cost of the steps that it took."""
        drafts, room, num_steps = self._begin_drafts(lines), self._room(num_rows), 0
        tokens, seconds = float(num_rows), self.costs.step(num_rows)
        backlogs = model.prepare(self._worth_a_step(drafts, tokens / seconds)[:room])
        going = {sequence: drafts[sequence] for sequence in backlogs}
        is_catching_up = sum(backlogs.values()) > _MOST_GUESSES
        while wanted := self._worth_a_step(going, tokens / seconds)[:room]:
            started = perf_counter()
            drawn = model.step({s: [each.token_id for each in going[s].guesses] for s in wanted})
            if drawn and not is_catching_up:
                self.costs.note_draft(perf_counter() - started)
            going, is_catching_up = {}, False
            for sequence, (token_id, confidence) in drawn.items():
                # Nothing is drawn after a stop, so it is of no use to know that one is coming.
                if token_id < self._vocab_size and token_id not in sequence.stop_token_ids:
                    tokens += drafts[sequence].add(token_id, confidence)
                    going[sequence] = drafts[sequence]
            seconds += self.costs.draft + len(going) * self.costs.row
            room, num_steps = room - len(going), num_steps + 1
        lines |= {sequence: draft.with_lookup() for sequence, draft in drafts.items()}
        return num_steps * self.costs.draft

    def _choose(
        self, lines: dict[Sequence, list[Guess]], num_rows: int, seconds_spent: float
    ) -> dict[Sequence, list[int]]:
        """Likeliest first, for as long as each brings more than its time is worth."""
        offers = [
            [(guess, sequence) for guess in line[: sequence.num_tokens_to_guess]]
            for sequence, line in lines.items()
        ]
        likeliest = heapq.merge(*offers, key=lambda offer: -offer[0].chance)
        tokens, seconds = float(num_rows), self.costs.step(num_rows) + seconds_spent
        chosen: dict[Sequence, list[int]] = defaultdict(list)
        for guess, sequence in islice(likeliest, self._room(num_rows)):
            if guess.chance / self.costs.row <= tokens / seconds:
                break
            chosen[sequence].append(guess.token_id)
            tokens, seconds = tokens + guess.chance, seconds + self.costs.row
        return chosen

    def _widen(self, chunk: Chunk, guesses: list[int]) -> Chunk:
        if not guesses:
            return chunk
        end = self._blocks.stretch(chunk.sequence, chunk.end + len(guesses))
        self.num_guesses += end - chunk.end
        outputs = range(chunk.outputs.start, end)
        return Chunk(chunk.sequence, chunk.start, end, outputs, tuple(guesses[: end - chunk.end]))


def _guessable(chunks: list[Chunk]) -> Iterator[Sequence]:
    for chunk in chunks:
        sequence = chunk.sequence
        # A model run past its end repeats itself, so guessing would only flatter a benchmark.
        if chunk.end == len(sequence.token_ids) and not sequence.params.ignore_eos:
            yield sequence
