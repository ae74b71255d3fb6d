"""Which adapters have a slot. When there are too few, they take turns in the order they came."""

from collections.abc import Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field

from hotshoe.engine.lora.bank import Bank
from hotshoe.engine.lora.layout import Packed
from hotshoe.engine.lora.store import Store
from hotshoe.engine.queue import WaitingQueue
from hotshoe.engine.sequence import Sequence
from hotshoe.engine.supplier import Supplier
from hotshoe.messages import Adapter

_IDLE_WAIT_SECONDS = 0.005


@dataclass
class _Turn:
    adapter: Adapter
    slot: int
    last_arrival: int
    """Of the sequences that were waiting when it began."""
    load: Future[Packed] | None
    """None once the adapter is in the slot."""
    started: set[int] = field(default_factory=set)
    """The arrivals of the first sequences that ran."""
    ending: bool = False
    """Another adapter waits for this slot."""


class Turns(Supplier):
    """A turn that is ending still starts up to `quota` of the sequences that it began with."""

    def __init__(self, bank: Bank, store: Store, quota: int) -> None:
        self._bank = bank
        self._store = store
        self._quota = quota
        self._free = list(reversed(range(bank.num_slots)))
        self._turns: dict[str, _Turn] = {}
        """By digest, oldest first."""
        self._line: dict[str, Adapter] = {}

    def may_start(self, sequence: Sequence) -> bool:
        if not (adapter := sequence.request.adapter):
            return True
        turn = self._turns.get(adapter.digest)
        return bool(turn and not turn.load and (not turn.ending or self._owes(turn, sequence)))

    def advance(self, running: list[Sequence], waiting: WaitingQueue) -> dict[Sequence, str]:
        busy = {adapter.digest for _, adapter in _with_adapters(running)}
        wanted: dict[str, Adapter] = {}
        for sequence, adapter in _with_adapters(waiting.oldest_heads):
            wanted.setdefault(adapter.digest, adapter)
            if (turn := self._turns.get(adapter.digest)) and self._owes(turn, sequence):
                busy.add(adapter.digest)
        self._line = {
            digest: wanted[digest]
            for digest in (*self._line, *wanted)
            if digest in wanted and digest not in self._turns
        }
        if self._line:
            # A slot that nobody wants goes first.
            spare = sorted((d for d in self._turns if d not in busy), key=wanted.__contains__)
            self._begin_turns(spare, max(sequence.arrival for sequence in waiting))
        for index, turn in enumerate(self._turns.values()):
            turn.ending = index < len(self._line)

        loads = [turn.load for turn in self._turns.values() if turn.load]
        if loads and not running and not any(map(self.may_start, waiting.oldest_heads)):
            wait(loads, _IDLE_WAIT_SECONDS, FIRST_COMPLETED)
        return self._fill_slots(waiting) if loads else {}

    def note_start(self, sequence: Sequence) -> None:
        adapter = sequence.request.adapter
        if adapter and len(started := self._turns[adapter.digest].started) < self._quota:
            started.add(sequence.arrival)

    def _owes(self, turn: _Turn, sequence: Sequence) -> bool:
        is_due = sequence.arrival <= turn.last_arrival and len(turn.started) < self._quota
        return is_due or sequence.arrival in turn.started

    def _begin_turns(self, spare: list[str], last_arrival: int) -> None:
        while self._line and (self._free or spare):
            slot = self._free.pop() if self._free else self._turns.pop(spare.pop(0)).slot
            adapter = self._line.pop(next(iter(self._line)))
            load = self._store.fetch(adapter)
            self._turns[adapter.digest] = _Turn(adapter, slot, last_arrival, load)

    def _fill_slots(self, waiting: WaitingQueue) -> dict[Sequence, str]:
        failures: dict[Sequence, str] = {}
        for digest, turn in list(self._turns.items()):
            if not (turn.load and turn.load.done()):
                continue
            if error := turn.load.exception():
                # Those that know of another copy of the files get a turn to try it.
                failures |= {s: str(error) for s in waiting if s.request.adapter == turn.adapter}
                self._free.append(self._turns.pop(digest).slot)
            else:
                self._bank.put(turn.slot, digest, turn.load.result())
                turn.load = None
        return failures


def _with_adapters(sequences: Iterable[Sequence]) -> list[tuple[Sequence, Adapter]]:
    return [(each, each.request.adapter) for each in sequences if each.request.adapter]
