"""Runs the model on a step's chunks."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from hotshoe.engine.batch import Batch, StepInput
from hotshoe.engine.capacity import Capacity, StepLimits
from hotshoe.engine.sequence import Chunk
from hotshoe.engine.staging import Staging
from hotshoe.engine.tape import Replay, Tape
from hotshoe.spec import Model, Rows, Step, Target

_COUNTS = ("tokens", "sequences", "outputs")
_FEW_TABLE_ENTRIES = 1 << 16
"""Up to here, copying whole rows of the block tables costs less than a second copy."""

_Size = tuple[int, int]
"""A recording's bounds: of tokens, and of outputs and sequences."""


class Runner:
    def __init__(
        self,
        model: Model,
        target: Target,
        capacity: Capacity,
        limits: StepLimits,
        width: int,
        inputs: Sequence[StepInput],
    ) -> None:
        """`width` is of the logits."""
        self._inputs = inputs
        self._model = model
        self._device = target.device
        self._block_size = capacity.block_size
        self._limits = limits
        max_tokens, max_sequences = limits.tokens, limits.sequences
        shapes = {
            **dict.fromkeys(_COUNTS, (1,)),
            **dict.fromkeys(("token_ids", "positions", "slots"), (max_tokens,)),
            "output_rows": (limits.outputs,),
            "context_lens": (max_sequences,),
            "query_starts": (max_sequences + 1,),
            # Last, so that its unused rows need not be copied.
            "block_tables": (max_sequences, math.ceil(capacity.max_model_len / self._block_size)),
        }
        self._staging = Staging(
            self._device, {name: (torch.int32, shape) for name, shape in shapes.items()}
        )
        arrays = dict(self._staging.arrays)
        tokens, sequences, outputs = (Rows(**vars(arrays.pop(name))) for name in _COUNTS)
        self._step = Step(tokens, sequences, outputs, images=None, **arrays)
        self.logits = self._device.allocate((limits.outputs, width), target.activation_dtype)
        self._live_logits = [self.logits[:count] for count in range(len(self.logits) + 1)]
        self._forward = partial(model.forward, self._step, self.logits)
        self._tape: Tape | None = None
        self._replays: dict[_Size, Replay] = {}

    @property
    def replay(self) -> Replay | None:
        """The largest recording."""
        return next(iter(self._replays.values()), None)

    def record(self, tape: Tape) -> None:
        """Decoding steps are recorded now, and steps with prompts when their size first comes."""
        self._tape = tape
        sizes = {self._size(count, count) for count in range(1, self._limits.tokens + 1)}
        # Largest first, so that the others can reuse its working memory.
        for size in sorted(filter(None, sizes), reverse=True):
            self._prepare(size)

    def run(self, chunks: list[Chunk], carry: Callable[[Tensor], None] | None = None) -> Tensor:
        """The logits of the chunks' output positions, in order.

        `carry` fills in the token ids that are still being drawn.
        """
        batch = self._batch_of(chunks)
        self.launch(batch, carry)
        return self._live_logits[len(batch.output_rows)]

    def launch(self, batch: Batch, carry: Callable[[Tensor], None] | None = None) -> None:
        num_tokens = len(batch.token_ids)
        num_outputs = max(len(batch.context_lens), len(batch.output_rows))
        replay = self._prepare(None if batch.eager else self._size(num_tokens, num_outputs))
        step = self._describe(batch)
        if carry:
            carry(step.token_ids.device[:num_tokens])
        if replay:
            replay()
        else:
            self._model.forward(step, self.logits)

    def _batch_of(self, chunks: list[Chunk]) -> Batch:
        batch = Batch.of(chunks, self._block_size)
        for each in self._inputs:
            each.gather(chunks, batch)
        return batch

    def _size(self, num_tokens: int, num_outputs: int) -> _Size | None:
        if not self._tape or not (tokens := self._device.recorded_rows(num_tokens)):
            return None
        tokens = min(tokens, self._limits.tokens)
        outputs = self._device.recorded_rows(num_outputs) or tokens
        return tokens, min(outputs, tokens, self._limits.outputs)

    def _prepare(self, size: _Size | None) -> Replay | None:
        """Set the step's bounds, and return its recording if it is to have one."""
        step = self._step
        if not (size and self._tape):
            step.tokens.bound = step.outputs.bound = step.sequences.bound = None
            return None
        step.tokens.bound, step.outputs.bound = size
        step.sequences.bound = min(size[1], self._limits.sequences)
        if size not in self._replays:
            self._describe(Batch())
            self._replays[size] = self._tape.record(self._forward, self._device)
        return self._replays[size]

    def _describe(self, batch: Batch) -> Step:
        step = self._step
        for array, values in (
            (step.tokens, [len(batch.token_ids)]),
            (step.sequences, [len(batch.context_lens)]),
            (step.outputs, [len(batch.output_rows)]),
            (step.token_ids, batch.token_ids),
            (step.positions, batch.positions),
            (step.slots, batch.slots),
            (step.output_rows, batch.output_rows),
            (step.query_starts, batch.query_starts),
            (step.context_lens, batch.context_lens),
        ):
            array.host[: len(values)] = values
        for index, blocks in enumerate(batch.block_tables):
            step.block_tables.host[index, : len(blocks)] = blocks
        self._upload(batch.block_tables)
        for each in self._inputs:
            step = each.stage(batch, step)
        return step

    def _upload(self, block_tables: list[list[int]]) -> None:
        tables, count = self._step.block_tables, len(block_tables)
        if count * tables.host.shape[1] <= _FEW_TABLE_ENTRIES:
            self._staging.to_device(unused_tail=tables.host[count:].size)
            return
        self._staging.to_device(unused_tail=tables.host.size)
        longest = max(map(len, block_tables))
        on_host = torch.from_numpy(tables.host[:count])
        self._device.copy_columns_to_device(tables.device[:count], on_host, longest)
