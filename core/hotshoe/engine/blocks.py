"""Who holds which KV block, and which prefix each full block stands for."""

import hashlib
import math
from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterator
from functools import partial
from itertools import takewhile

from hotshoe.engine.sequence import Sequence
from hotshoe.engine.storage import KvStorage
from hotshoe.engine.tiers import Load, Tiers
from hotshoe.messages import EngineRequest

# Committing memory costs calls for each layer, so it takes several blocks at once.
_BLOCKS_AT_ONCE = 32
_IDLE_WAIT_SECONDS = 0.005


class BlockPool:
    """A block is held by sequences, idle with a cached prefix, loading, blank, or uncommitted."""

    def __init__(self, storage: KvStorage, tiers: Tiers, cache_prefixes: bool) -> None:
        self._storage = storage
        self._tiers = tiers
        self._block_size = storage.block_size
        self._window = storage.window
        self._cache_prefixes = cache_prefixes
        self.reset()

    def reset(self) -> None:
        """Make every block blank."""
        self._tiers.reset()
        self.num_reached = 0
        """No block from here on has been used."""
        self._holders: Counter[int] = Counter()
        self._idle: OrderedDict[int, None] = OrderedDict()
        # A stack, so that memory already touched is used before more is.
        self._blank = list(reversed(range(self._storage.num_committed)))
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._unkept: set[Sequence] = set()
        """The tiers have not been told of these sequences' prompts."""

    @property
    def num_used(self) -> int:
        return len(self._holders)

    @property
    def num_cached(self) -> int:
        return len(self._idle)

    @property
    def num_recycled(self) -> int:
        """How many blank blocks have been used before."""
        return len(self._blank) - (self._storage.num_committed - self.num_reached)

    def unreached(self, blocks: range) -> Iterator[int]:
        """Those of `blocks` that have never been used, each committed first."""
        for block in range(max(blocks.start, self.num_reached), blocks.stop):
            if block >= self._storage.num_committed and not self._grow(1):
                return
            yield block

    def count_uncached(self, sequence: Sequence) -> int:
        """About how many tokens a waiting sequence must compute. It is worked out only once."""
        if sequence.num_uncached_tokens is None:
            sequence.num_uncached_tokens = len(sequence.token_ids) - self.count_cached(sequence)
        return sequence.num_uncached_tokens

    def count_cached(self, sequence: Sequence) -> int:
        """How many of a waiting sequence's tokens it would find, if it were admitted now."""
        return len(self._cached_prefix(sequence)) * self._block_size

    def can_admit(self, sequence: Sequence) -> bool:
        """True during a load too: nothing should be preempted for room that it only borrows."""
        return self._is_loading() or self._has_room_beside(self._cached_prefix(sequence), sequence)

    def admit(self, sequence: Sequence) -> bool:
        """Give a sequence its cached prefix, and blocks for the rest of its tokens.

        False if there is no room, or while its prefix is on the way from a tier.
        """
        while True:
            loading, hits = self._is_loading(), self._cached_prefix(sequence)
            if not self._has_room_beside(hits, sequence):
                return False
            found = self._tiers.find(sequence, partial(self._missing_keys, sequence, len(hits)))
            if not found:
                break
            if loading:
                return False
            # The hits are held so that they are not evicted to make room for their continuation.
            self._hold(hits)
            source, keys = found
            blocks = self._claim(len(keys))
            self._tiers.load = Load(source, sequence, keys, blocks, self._tiers.block_bytes)
            self._let_go(hits)
        self._hold(hits)
        sequence.blocks = hits + self._take(self._num_blocks(sequence) - len(hits))
        sequence.num_offered_blocks = len(hits)
        sequence.num_computed_tokens = len(hits) * self._block_size
        if self._tiers:
            self._unkept.add(sequence)
        return True

    def wait_for_load(self) -> bool:
        """Whether a load may be what keeps sequences waiting. If so, it gets a moment."""
        if load := self._tiers.load:
            load.is_over(_IDLE_WAIT_SECONDS)
        return bool(load)

    def extend(self, sequence: Sequence) -> bool:
        """Make room for a running sequence's newest token, and free what it can no longer see."""
        if sequence in self._unkept and sequence.num_computed_tokens >= sequence.num_prompt_tokens:
            self._unkept.remove(sequence)
            self._keep(sequence.blocks[sequence.num_freed_blocks :])
        if self._window:
            num_unseen = (sequence.num_computed_tokens + 1 - self._window) // self._block_size
            if num_unseen > sequence.num_freed_blocks:
                self._leave(sequence.blocks[sequence.num_freed_blocks : num_unseen])
                sequence.num_freed_blocks = num_unseen
                sequence.num_offered_blocks = max(sequence.num_offered_blocks, num_unseen)
        num_new = self._num_blocks(sequence) - len(sequence.blocks)
        if num_new > 0 and sequence.num_new_tokens:
            if self._count_available(num_new) < num_new:
                self._end_load()
                if self._count_available(num_new) < num_new:
                    return False
            sequence.blocks += self._take(num_new)
        return True

    def stretch(self, sequence: Sequence, length: int) -> int:
        """Give a running sequence room for `length` tokens, and say for how many it has room."""
        num_new = math.ceil(length / self._block_size) - len(sequence.blocks)
        if num_new > 0 and self._count_available(num_new) >= num_new:
            sequence.blocks += self._take(num_new)
        return min(length, len(sequence.blocks) * self._block_size)

    def offer_prefix(self, sequence: Sequence, end: int) -> None:
        """This step computes the tokens up to `end`.

        Other sequences may hit them at once: a step writes K and V before it attends.
        """
        num_full = min(end, sequence.num_known_tokens) // self._block_size
        while self._cache_prefixes and (index := sequence.num_offered_blocks) < num_full:
            self._name(sequence.blocks[index], self._key(sequence, index))
            sequence.num_offered_blocks += 1

    def release(self, sequence: Sequence) -> None:
        self._leave(sequence.blocks[sequence.num_freed_blocks :])
        self._unkept.discard(sequence)
        sequence.forget_cache()

    def _is_loading(self) -> bool:
        if self._tiers.load and self._tiers.load.is_over():
            self._end_load()
        return bool(self._tiers.load)

    def _end_load(self) -> None:
        """What has arrived becomes a cached prefix like any other."""
        if not (load := self._tiers.load):
            return
        num_filled, self._tiers.load = load.stop(), None
        for key, block in zip(load.keys[:num_filled], load.blocks, strict=False):
            self._name(block, key)
        for block in reversed(load.blocks):
            self._shelve(block)

    def _name(self, block: int, key: bytes) -> None:
        if self._block_of.setdefault(key, block) == block:
            self._key_of[block] = key

    def _keep(self, blocks: list[int]) -> None:
        if self._tiers:
            self._tiers.keep({self._key_of[each]: each for each in blocks if each in self._key_of})

    def _leave(self, blocks: list[int]) -> None:
        self._keep(blocks)
        self._let_go(blocks)

    def _hold(self, blocks: list[int]) -> None:
        for block in blocks:
            self._idle.pop(block, None)
        self._holders.update(blocks)

    def _let_go(self, blocks: list[int]) -> None:
        # Last block first, so that a prefix outlives its continuations.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if not self._holders[block]:
                del self._holders[block]
                self._shelve(block)

    def _shelve(self, block: int) -> None:
        if block in self._key_of:
            self._idle[block] = None
        else:
            self._blank.append(block)

    def _has_room_beside(self, hits: list[int], sequence: Sequence) -> bool:
        num_new = self._num_blocks(sequence) - len(hits)
        return num_new + sum(block in self._idle for block in hits) <= self._count_available(
            num_new
        )

    def _count_available(self, num_wanted: int) -> int:
        """More memory is committed sooner than a cached prefix is lost."""
        if (num_missing := num_wanted - len(self._blank)) > 0:
            self._grow(num_missing)
        return len(self._blank) + len(self._idle)

    def _grow(self, count: int) -> bool:
        self._blank[:0] = reversed(new := self._storage.grow(max(count, _BLOCKS_AT_ONCE)))
        return bool(new)

    def _take(self, count: int) -> list[int]:
        self._holders.update(blocks := self._claim(count))
        return blocks

    def _claim(self, count: int) -> list[int]:
        if (num_missing := count - len(self._blank)) > 0:
            self._evict(max(num_missing, self._tiers.blocks_at_once))
        if blocks := sorted(self._blank.pop() for _ in range(count)):
            self.num_reached = max(self.num_reached, blocks[-1] + 1)
        return blocks

    def _evict(self, count: int) -> None:
        blocks = [self._idle.popitem(last=False)[0] for _ in range(min(count, len(self._idle)))]
        evicted = {self._key_of.pop(block): block for block in blocks}
        for key in evicted:
            del self._block_of[key]
        self._tiers.evict(evicted)
        self._blank += blocks

    def _num_blocks(self, sequence: Sequence) -> int:
        return math.ceil(len(sequence.token_ids) / self._block_size)

    def _reusable(self, sequence: Sequence) -> range:
        """The indexes of the blocks that hold no position whose logits are wanted."""
        return range(sequence.first_wanted_position // self._block_size)

    def _cached_prefix(self, sequence: Sequence) -> list[int]:
        keys = (self._key(sequence, index) for index in self._reusable(sequence))
        return [self._block_of[key] for key in takewhile(self._block_of.__contains__, keys)]

    def _missing_keys(self, sequence: Sequence, start: int) -> Iterator[bytes]:
        keys = (self._key(sequence, index) for index in self._reusable(sequence)[start:])
        return takewhile(lambda key: key not in self._block_of, keys)

    def _key(self, sequence: Sequence, index: int) -> bytes:
        """A digest of the salt, the adapter, and every token and image up to a block's end."""
        keys = sequence.block_keys
        while len(keys) <= index:
            start = len(keys) * self._block_size
            tokens = array("i", sequence.token_ids[start : start + self._block_size])
            tokens.append(sequence.position_shift)
            parent = keys[-1] if keys else _first_key(sequence.request)
            images = (
                image.start.to_bytes(8) + image.digest
                for image in sequence.request.images
                if start <= image.start < start + self._block_size
            )
            keys.append(_digest(b"".join([parent, tokens.tobytes(), *images])))
        return keys[index]


def _first_key(request: EngineRequest) -> bytes:
    return _digest(ascii((request.cache_salt, request.adapter and request.adapter.digest)).encode())


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()
