"""Host memory for blocks that leave the device: cached prefixes, and preempted sequences."""

import logging
import math
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby, takewhile

from humanize import naturalsize

from hotshoe.spec import CacheTier, ConfigError, TierNeed, host_memory
from hotshoe.tiers.slab import Pairs, Slab

logger = logging.getLogger("hotshoe")

_DEFAULT_BYTES = 4 << 30
# Shares of the host's free memory.
_DEFAULT_SHARE = 0.1
_MOST_SHARE = 0.85
_SLAB_BYTES = 128 << 20
"""Pinning holds up a step, so memory is taken this much at a time."""


class HostTier(CacheTier):
    """The least recently used block goes first."""

    blocks_at_once = 32  # A copy costs a call for each layer.

    def __init__(self, need: TierNeed) -> None:
        free = host_memory().free
        size = need.host_bytes or min(_DEFAULT_BYTES, free * _DEFAULT_SHARE)
        if size > free * _MOST_SHARE:
            raise ConfigError(
                f"swap_space is {naturalsize(size, binary=True)}, but only "
                f"{naturalsize(free, binary=True)} of host memory is free: lower it"
            )
        self._need = need
        self._most_slots = math.ceil(size / need.block_bytes)
        self._slab_slots = math.ceil(_SLAB_BYTES / need.block_bytes)
        self._slabs: list[Slab] = []
        self._num_slots = 0
        self._wait_for_stores: Callable[[], None] = lambda: None
        self._slot_of: OrderedDict[bytes, int] = OrderedDict()
        self._thrifty = need.host_bytes is None
        """Copies share the device with steps. So unless the user asked for this tier, it stops
        copying once it has been filled without a hit, until a block that it left out is missed."""
        self._num_unrewarded = 0
        self._left_out: OrderedDict[bytes, None] = OrderedDict()

    def holds(self, key: bytes) -> bool:
        if found := key in self._slot_of:
            self._slot_of.move_to_end(key)
        if found or key in self._left_out:
            self._num_unrewarded = 0
        return found

    def load(self, keys: Sequence[bytes], blocks: Sequence[int]) -> int:
        slots = [self._slot_of[key] for key in takewhile(self._slot_of.__contains__, keys)]
        self._wait_for_stores()
        for slab, pairs in self._by_slab(zip(blocks, slots, strict=False)):
            slab.copy_to_cache(pairs)
        return len(slots)

    def evict(self, blocks: Mapping[bytes, int]) -> None:
        for key in filter(self._slot_of.__contains__, blocks):
            self._slot_of.move_to_end(key)
        new = [key for key in blocks if key not in self._slot_of]
        if self._thrifty and self._num_unrewarded >= self._most_slots:
            self._left_out.update(dict.fromkeys(new))
            while len(self._left_out) > self._most_slots:
                self._left_out.popitem(last=False)
            return
        self._num_unrewarded += len(new)
        self._grow(len(self._slot_of) + len(new))
        new = new[max(len(new) - self._num_slots, 0) :]
        slots = list(range(len(self._slot_of), self._num_slots)[: len(new)])
        slots += [self._slot_of.popitem(last=False)[1] for _ in range(len(new) - len(slots))]
        # Neighbouring blocks get neighbouring slots, and so cross in one copy.
        slot_of_block = dict(zip(sorted(blocks[key] for key in new), sorted(slots), strict=True))
        self._slot_of.update((key, slot_of_block[blocks[key]]) for key in new)
        for slab, pairs in self._by_slab(slot_of_block.items()):
            self._wait_for_stores = slab.copy_from_cache(pairs)

    def reset(self) -> None:
        self._slot_of.clear()

    def _grow(self, num_wanted: int) -> None:
        while self._num_slots < min(num_wanted, self._most_slots):
            count = min(self._slab_slots, self._most_slots - self._num_slots)
            try:
                self._slabs.append(Slab(self._need, count))
            except (ConfigError, MemoryError, OSError, RuntimeError) as error:
                logger.warning("The swap space stays at %d blocks: %s", self._num_slots, error)
                self._most_slots = self._num_slots
            else:
                self._num_slots += count

    def _by_slab(self, pairs: Pairs) -> Iterator[tuple[Slab, Pairs]]:
        for index, run in groupby(pairs, lambda pair: pair[1] // self._slab_slots):
            yield self._slabs[index], [(block, slot % self._slab_slots) for block, slot in run]
