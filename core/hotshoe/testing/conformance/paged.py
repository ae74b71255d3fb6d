"""Sequences laid out in a paged cache as badly as the contract allows."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from unittest import SkipTest

import torch
from humanize import naturalsize
from torch import Tensor

from hotshoe.spec import Attention, CacheOffer, Mirrored, Rows, Step, Target
from hotshoe.testing.conformance.buffers import (
    NUM_DEAD_ROWS,
    WILD_INDEX,
    GuardedBuffer,
    download,
    integers,
    mirror,
    record,
    refill,
)
from hotshoe.testing.conformance.compare import require, require_same_bits

_COUNTS = ("tokens", "sequences", "outputs")


class Span(NamedTuple):
    """The positions that one sequence adds in a step."""

    sequence: int
    start: int
    stop: int


class Prefix(NamedTuple):
    """The first keys of an earlier sequence, all before its queries."""

    sequence: int
    length: int


@dataclass(frozen=True)
class Tokens:
    """K and V for every position of a sequence, and queries for its last ones."""

    query: Tensor
    key: Tensor
    value: Tensor

    @property
    def first_query(self) -> int:
        return len(self.key) - len(self.query)

    @classmethod
    def random(cls, need: Attention, target: Target, length: int, num_queries: int) -> "Tokens":
        query = torch.randn(num_queries, need.num_heads * need.cache.head_size)
        key, value = torch.randn(2, length, need.cache.num_kv_heads * need.cache.head_size)
        return cls(query.to(target.dtype), key.to(target.dtype), value.to(target.dtype))


def scatter_blocks(count: int, block_elements: int | None = None) -> list[int]:
    """Block numbers in random order, with a spare block on each side of each.

    Given the `block_elements`, they lie near offset 0 and past 2**29, 2**30 and 2**31 elements,
    so past 2**31 bytes too.
    """
    offsets = [2**31, 2**30, 2**29, 0] if block_elements else [0]
    bases = itertools.cycle(offset // (block_elements or 1) for offset in offsets)
    return [next(bases) + 2 * index + 1 for index in torch.randperm(count).tolist()]


class PagedCache:
    """One layer's cache, with blocks for each of `sequences`, whose slots start as NaN.

    A sequence in `prefixes` shares the blocks that its prefix fills, as after a cache hit.
    """

    def __init__(
        self,
        target: Target,
        offer: CacheOffer,
        sequences: Sequence[Tokens],
        *,
        far: bool = False,
        prefixes: Mapping[int, Prefix] | None = None,
    ) -> None:
        self.target = target
        self.sequences = sequences
        self.backend = offer.build()
        self.block_size = offer.layout.block_size
        (probe,) = self.backend.allocate(2, 1)
        block_elements = probe[0].numel()
        require(
            len(probe) == 2
            and probe[0].is_contiguous()
            and block_elements * probe.element_size() == offer.layout.block_bytes,
            f"a block is not the {offer.layout.block_bytes} contiguous bytes of its layout",
        )

        counts = [math.ceil(len(tokens.key) / self.block_size) for tokens in sequences]
        hits = [(prefixes or {}).get(i, Prefix(0, 0)) for i in range(len(sequences))]
        num_shared = [hit.length // self.block_size for hit in hits]
        self._own_starts = [shared * self.block_size for shared in num_shared]
        blocks = scatter_blocks(sum(counts) - sum(num_shared), block_elements if far else None)
        unassigned = iter(blocks)
        self.tables: list[list[int]] = []
        for count, hit, shared in zip(counts, hits, num_shared, strict=True):
            borrowed = self.tables[hit.sequence][:shared] if shared else []
            self.tables.append([*borrowed, *itertools.islice(unassigned, count - shared)])
        num_blocks = max(blocks) + 2
        if (num_bytes := num_blocks * offer.layout.block_bytes) > target.device.memory().free:
            raise SkipTest(f"needs {naturalsize(num_bytes, binary=True)} free on the device")
        self.tensor = self.backend.allocate(num_blocks, 1 if far else 2)[-1]
        self.blocks = blocks
        self.spares = sorted({block + side for block in blocks for side in (-1, 1)})
        # Unless they are far apart, the blocks and their spares are the whole cache.
        for part in [self.tensor[at - 1 : at + 2] for at in blocks] if far else [self.tensor]:
            target.device.commit(part)

        rig = StepRig(self, self._own_spans([count * self.block_size for count in counts]))
        rig.key.load()
        rig.value.load()
        rig.write()

    def write_history(self) -> None:
        """Store the positions that come before each sequence's queries."""
        StepRig(self, self._own_spans([tokens.first_query for tokens in self.sequences])).write()

    def _own_spans(self, stops: Sequence[int]) -> list[Span]:
        """An engine never writes a slot twice in one step."""
        spans = map(Span, itertools.count(), self._own_starts, stops)
        return [span for span in spans if span.start < span.stop]

    def read_blocks(self, blocks: Sequence[int]) -> Tensor:
        """The bytes of each block."""
        device = self.target.device
        if self.tensor.is_contiguous() and len(self.tensor) == len(self.blocks + self.spares):
            found = download(device, self.tensor)[list(blocks)]
        else:
            found = torch.stack([download(device, self.tensor[block]) for block in blocks])
        return found.flatten(1).view(torch.uint8)

    def snapshot(self) -> Callable[[], None]:
        """Returns a check that, since now, every sequence's blocks changed and no others did."""
        blocks, spares = self.read_blocks(self.blocks), self.read_blocks(self.spares)

        def check() -> None:
            changed = (self.read_blocks(self.blocks) != blocks).any(1)
            missed = list(itertools.compress(self.blocks, (~changed).tolist()))
            require(not missed, f"did not write to blocks {missed[:4]}")
            require_same_bits(self.read_blocks(self.spares), spares, "wrote past a block")

        return check


class StepRig:
    """A step with its K and V, at fixed addresses, with room for `spans` and a few dead rows."""

    def __init__(
        self,
        cache: PagedCache,
        spans: Sequence[Span],
        *,
        window: int | None = None,
        aligned: bool = True,
    ) -> None:
        self.cache = cache
        self._window = window
        self._aligned = aligned
        self._device = device = cache.target.device
        self._max_tokens = sum(span.stop - span.start for span in spans) + NUM_DEAD_ROWS
        self._max_sequences = len(spans) + NUM_DEAD_ROWS
        self.key = self.buffer(cache.sequences[0].key.shape[1], is_output=False)
        self.value = self.buffer(cache.sequences[0].value.shape[1], is_output=False)
        self._arrays: dict[str, Any] = {
            name: mirror(device, values, Rows if name in _COUNTS else Mirrored)
            for name, values in self._describe([]).items()
        }
        self.step = Step(**self._arrays)
        self.load(spans)

    def buffer(self, width: int, *, is_output: bool) -> GuardedBuffer:
        shape, dtype = (self._max_tokens, width), self.cache.target.activation_dtype
        return GuardedBuffer(
            self._device, *shape, dtype, is_output=is_output, aligned=self._aligned
        )

    def load(self, spans: Sequence[Span]) -> None:
        for name, values in self._describe(spans).items():
            refill(self._device, self._arrays[name], values)
        sequences = self.cache.sequences
        self.key.load(*(sequences[i].key[start:stop] for i, start, stop in spans))
        self.value.load(*(sequences[i].value[start:stop] for i, start, stop in spans))

    def write(self) -> None:
        self.cache.backend.write(self.cache.tensor, self.key.view, self.value.view, self.step)

    def record(self, call: Callable[[], None], bound: int, *, capture: bool) -> Callable[[], None]:
        """A recording for steps of up to `bound` tokens."""
        self.load([])
        step, sequences = self.step, min(bound, self._max_sequences)
        bounds = {
            step.tokens: min(bound, self._max_tokens),
            step.sequences: sequences,
            step.outputs: sequences,
        }
        return record(self._device, call, list(self._arrays.values()), bounds, capture=capture)

    def _describe(self, spans: Sequence[Span]) -> dict[str, Tensor]:
        tables, block_size = self.cache.tables, self.cache.block_size
        positions = [position for _, start, stop in spans for position in range(start, stop)]
        slots = [
            tables[sequence][position // block_size] * block_size + position % block_size
            for sequence, start, stop in spans
            for position in range(start, stop)
        ]
        starts = [0, *itertools.accumulate(stop - start for _, start, stop in spans)]
        live_tables = [tables[i][: math.ceil(stop / block_size)] for i, _, stop in spans]
        if self._window:
            for table, span in zip(live_tables, spans, strict=True):
                unseen = max(span.start + 1 - self._window, 0) // block_size
                table[:unseen] = [WILD_INDEX] * unseen
        live_tables += [[]] * (self._max_sequences - len(spans))
        table_width = max(map(len, tables)) + 2
        # Dead tokens point at a live slot, so that storing their NaN shows.
        slots += [tables[0][0] * block_size] * (self._max_tokens - len(slots))
        return {
            "tokens": integers([len(positions)]),
            "sequences": integers([len(spans)]),
            "outputs": integers([len(spans)]),
            "token_ids": integers([0] * len(positions), self._max_tokens),
            "positions": integers(positions, self._max_tokens),
            "slots": integers(slots),
            "output_rows": integers([start - 1 for start in starts[1:]], self._max_sequences),
            "query_starts": integers(starts, self._max_sequences + 1),
            "context_lens": integers([span.stop for span in spans], self._max_sequences),
            "block_tables": torch.stack([integers(table, table_width) for table in live_tables]),
        }
