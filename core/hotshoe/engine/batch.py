"""A step in plain numbers: all that a rank needs to run it."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import msgspec
from torch import Tensor

from hotshoe.engine.sequence import Chunk
from hotshoe.spec import Step


class ImagePart(NamedTuple):
    """Adjacent tokens of an image."""

    first_row: int
    embeddings: Tensor
    offset: int
    """Of the first, among the image's tokens."""
    image_width: int


class Batch(msgspec.Struct, array_like=True):
    """The fields up to `block_tables` are those of `Step`. A `StepInput` fills the others."""

    token_ids: list[int] = []
    positions: list[int] = []
    slots: list[int] = []
    output_rows: list[int] = []
    query_starts: list[int] = msgspec.field(default_factory=lambda: [0])
    context_lens: list[int] = []
    block_tables: list[list[int]] = []
    adapter_slots: list[int] = []
    """By sequence. Negative for no adapter."""
    image_parts: list[ImagePart] = []
    eager: bool = False
    """No recording can run it."""

    @classmethod
    def of(cls, chunks: list[Chunk], block_size: int) -> "Batch":
        batch = cls()
        for chunk in chunks:
            sequence, span = chunk.sequence, range(chunk.start, chunk.end)
            blocks, shift = sequence.blocks, sequence.position_shift
            batch.output_rows += [len(batch.slots) + at - chunk.start for at in chunk.outputs]
            batch.token_ids += chunk.token_ids
            batch.positions += range(chunk.start + shift, chunk.end + shift)
            batch.slots += [blocks[at // block_size] * block_size + at % block_size for at in span]
            batch.query_starts.append(len(batch.slots))
            batch.context_lens.append(chunk.end)
            batch.block_tables.append(blocks)
        return batch


class StepInput(ABC):
    """What a model reads in a step besides its tokens: adapters, or images."""

    @abstractmethod
    def gather(self, chunks: list[Chunk], batch: Batch) -> None:
        """On rank 0: add to the chunks' batch all that `stage` needs."""

    @abstractmethod
    def stage(self, batch: Batch, step: Step) -> Step:
        """On every rank: copy it to the device. Only an `eager` batch may get another `step`."""
