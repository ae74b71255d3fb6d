"""Rank 0's runner. It cuts a step into parts, so that pipeline stages work at the same time."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from hotshoe.engine.batch import Batch
from hotshoe.engine.ranks.team import Command, Team
from hotshoe.engine.runner import Runner
from hotshoe.engine.sequence import Chunk, count_tokens

_PASSES_IN_A_STEP = 64
"""A full step's arithmetic takes about as long as reading the weights this many times."""


class Run(Command):
    batches: list[Batch]


def count_parts(num_tokens: int, num_stages: int, step_tokens: int) -> int:
    """With `m` parts, a step takes `(m + stages - 1) * (reading + arithmetic / m)`."""
    arithmetic_to_reading = _PASSES_IN_A_STEP * num_tokens / step_tokens
    best = round(math.sqrt((num_stages - 1) * arithmetic_to_reading))
    return max(min(best, num_tokens), 1)


def cut(chunks: list[Chunk], count: int) -> list[list[Chunk]]:
    """Equal runs of tokens. They stay in order, so K and V are written before they are read."""
    if count == 1:
        return [chunks]
    total = count_tokens(chunks)
    parts, rest = [], chunks[::-1]
    for first, end in pairwise(total * index // count for index in range(count + 1)):
        part, room = [], end - first
        while room:
            chunk = rest.pop()
            if (border := chunk.start + room) < chunk.end:
                rest.append(_piece(chunk, border, chunk.end))
                chunk = _piece(chunk, chunk.start, border)
            part.append(chunk)
            room -= chunk.end - chunk.start
        parts.append(part)
    return parts


def _piece(chunk: Chunk, start: int, end: int) -> Chunk:
    outputs = range(max(chunk.outputs.start, start), min(chunk.outputs.stop, end))
    first_guess = chunk.end - len(chunk.guesses)
    guesses = chunk.guesses[max(start - first_guess, 0) : max(end - first_guess, 0)]
    return replace(chunk, start=start, end=end, outputs=outputs, guesses=guesses)


class SharedRunner(Runner):
    def __init__(self, team: Team, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._team = team
        self._own_logits = self._live_logits
        joined = self._device.allocate(self.logits.shape, self.logits.dtype)
        self._joined_logits = [joined[:count] for count in range(len(joined) + 1)]

    def run(self, chunks: list[Chunk], carry: Callable[[Tensor], None] | None = None) -> Tensor:
        num_tokens = count_tokens(chunks)
        count = count_parts(num_tokens, self._team.shard.num_stages, self._device.step_tokens)
        batches = [self._batch_of(part) for part in cut(chunks, count)]
        if carry:
            for batch in batches:
                batch.token_ids = self._carried(batch.token_ids, carry)
        self._live_logits = self._own_logits if count == 1 else self._joined_logits
        row = 0
        with self._team.working():
            self._team.tell(Run(batches))
            for batch in batches:
                self.launch(batch)
                start, row = row, row + len(batch.output_rows)
                if count > 1:
                    self._live_logits[row][start:].copy_(self._own_logits[row - start])
        return self._live_logits[row]

    def _carried(self, token_ids: list[int], carry: Callable[[Tensor], None]) -> list[int]:
        """Workers cannot see this device's last draw, so the host waits for it."""
        on_host = torch.tensor(token_ids, dtype=torch.int32)
        carry(on_device := self._device.upload(on_host))
        self._device.copy_to_host(on_host, on_device)
        return on_host.tolist()
