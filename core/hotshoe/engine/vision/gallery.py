"""Which images are encoded, and when. A sequence starts once it has all that it will read.

The results stay in host memory. Images that a prefix-cache hit covers are not encoded at all.
"""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterator
from itertools import chain
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

from torch import Tensor

from hotshoe.engine.queue import WaitingQueue
from hotshoe.engine.sequence import Sequence
from hotshoe.engine.supplier import Supplier
from hotshoe.engine.vision.encoder import Encoder, Encoding
from hotshoe.messages import Image

_RECENT_TOKENS = 2**14
"""Results kept for whoever brings the same image again."""
_TOKENS_AHEAD = 2**14
"""Encoding pauses when this much is ready, and waits only for room to run."""

_Key = tuple[str | None, bytes]


class _Job(NamedTuple):
    sequence: Sequence
    image: Image
    encoding: Encoding


class Gallery(Supplier):
    count_cached: Callable[[Sequence], int]
    """How many of a waiting sequence's tokens the prefix cache holds now."""

    def __init__(self, encoder: Encoder, step_tokens: int) -> None:
        self.num_encoded = 0
        self._encoder = encoder
        self._step_tokens = step_tokens
        self._held: WeakKeyDictionary[Sequence, dict[int, Tensor]] = WeakKeyDictionary()
        """What each sequence has yet to read, by the start of the image."""
        self._known: WeakValueDictionary[_Key, Tensor] = WeakValueDictionary()
        self._recent: OrderedDict[_Key, Tensor] = OrderedDict()
        self._under_way: dict[bool, _Job] = {}
        """By whether it is aside: a much smaller image, which need not wait for the other."""

    def may_start(self, sequence: Sequence) -> bool:
        return not sequence.request.images or next(self._missing(sequence), None) is None

    def advance(self, running: list[Sequence], waiting: WaitingQueue) -> dict[Sequence, str]:
        """Encode for about as long as a step's worth of patches takes to cross the tower."""
        # With nothing running, those that are ready must be waiting for something besides room.
        room = _TOKENS_AHEAD if running else math.inf
        self._under_way = {at: j for at, j in self._under_way.items() if j.sequence in waiting}
        spent = self._encode(waiting, room, self._step_tokens / 2, aside=True)
        self._encode(waiting, room, max(self._step_tokens - spent, 1), aside=False)
        return {}

    def read(self, sequence: Sequence, image: Image, start: int, end: int) -> Tensor:
        """The embeddings of these positions of a running sequence, which reads each only once."""
        held = self._held[sequence]
        rows = held[image.start][start - image.start : end - image.start]
        self._held[sequence] = {at: each for at, each in held.items() if at + len(each) > end}
        return rows

    def release(self, sequence: Sequence) -> None:
        """It is past its last image. Any that it still holds came from the prefix cache instead."""
        self._held.pop(sequence, None)

    def _missing(self, sequence: Sequence) -> Iterator[Image]:
        held, num_cached = self._held.setdefault(sequence, {}), None
        for image in sequence.request.images:
            if image.start in held:
                continue
            if num_cached is None:
                num_cached = self.count_cached(sequence)
            if image.end <= num_cached:
                continue
            if (known := self._known.get(_key(sequence, image))) is None:
                yield image
            else:
                held[image.start] = known

    def _encode(self, waiting: WaitingQueue, room: float, budget: float, aside: bool) -> float:
        """Returns what it spent."""
        spent = 0.0
        # An interruption leaves nothing under way, so the image starts again.
        job = self._under_way.pop(aside, None) or self._next_job(waiting, room, aside)
        while job and spent < budget:
            try:
                spent += next(job.encoding)
            except StopIteration as end:
                self._keep(job.sequence, job.image, end.value)
                job = self._next_job(waiting, room, aside)
        if job:
            self._under_way[aside] = job
        return spent

    def _next_job(self, waiting: WaitingQueue, room: float, aside: bool) -> _Job | None:
        other, most_tokens = self._under_way.get(not aside), math.inf
        if aside:
            if not other:
                return None
            most_tokens = min(self._encoder.most_tokens_aside, other.image.num_tokens / 2)
        taken = other and _key(other.sequence, other.image)
        # Heads first, or those behind one could hold all the room and never start.
        heads = waiting.oldest_heads
        for sequence in heads if aside else chain(heads, waiting):
            if not sequence.request.images:
                continue
            image = next(self._missing(sequence), None)
            if image and image.num_tokens <= most_tokens and _key(sequence, image) != taken:
                return _Job(sequence, image, self._encoder.encode(image, aside))
            if (room := room - sum(each.num_tokens for each in sequence.request.images)) <= 0:
                break
        return None

    def _keep(self, sequence: Sequence, image: Image, embeddings: Tensor) -> None:
        key = _key(sequence, image)
        self._held.setdefault(sequence, {})[image.start] = embeddings
        self._known[key] = self._recent[key] = embeddings
        self.num_encoded += 1
        while sum(map(len, self._recent.values())) > _RECENT_TOKENS:
            self._recent.popitem(last=False)


def _key(sequence: Sequence, image: Image) -> _Key:
    """With the salt, or the time taken would show what others have sent."""
    return sequence.request.cache_salt, image.digest
