"""A small model that follows the sequences in a KV cache of its own, and draws ahead of them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import takewhile

from hotshoe.engine.constraints import NO_MASKS
from hotshoe.engine.loading import LoadedModel
from hotshoe.engine.sampler import Sampler
from hotshoe.engine.sequence import Chunk, Sequence
from hotshoe.messages import EngineRequest
from hotshoe.params import SamplingParams

_BACKLOG_PER_TOKEN = 64
"""Reading a long prompt pays only over a long reply: one token for this many, before and after."""


@dataclass
class _Shadow:
    sequence: Sequence
    """The draft model's own copy."""
    num_settled: int
    """Its tokens past these are guesses."""


class DraftModel:
    def __init__(self, model: LoadedModel) -> None:
        assert isinstance(model.sampler, Sampler)
        self._model = model
        self._sampler = model.sampler
        self._blocks = model.blocks
        self._shadows: dict[Sequence, _Shadow] = {}

    def restart(self) -> None:
        self._blocks.reset()
        self._shadows.clear()

    def prepare(self, sequences: list[Sequence]) -> dict[Sequence, int]:
        """Those that it can follow now, each with how many of its tokens are still to be read."""
        for sequence in [each for each in self._shadows if not each.blocks]:
            self._blocks.release(self._shadows.pop(sequence).sequence)
        backlogs = {sequence: self._prepare(sequence) for sequence in sequences}
        return {sequence: backlog for sequence, backlog in backlogs.items() if backlog}

    def step(self, guesses: Mapping[Sequence, list[int]]) -> dict[Sequence, tuple[int, float]]:
        """The token after each sequence's guesses so far, and the probability that it has.

        A sequence is left out if it has no room, or has more to read than one step holds.
        """
        chunks: dict[Sequence, Chunk] = {}
        spare = self._model.limits.tokens - len(guesses)
        for sequence, token_ids in guesses.items():
            own = self._follow(sequence, token_ids).sequence
            start, length = own.num_computed_tokens, len(own.token_ids)
            if own.num_new_tokens and self._blocks.stretch(own, length) == length:
                end = min(length, start + 1 + spare)
                chunks[sequence] = Chunk(own, start, end, range(length - 1, end))
                spare -= end - start - 1
        if not chunks:
            return {}
        batch = list(chunks.values())
        results = self._sampler.start(self._model.runner.run(batch), batch, NO_MASKS).result()
        for sequence, chunk in chunks.items():
            chunk.sequence.num_computed_tokens = chunk.end
            self._blocks.offer_prefix(chunk.sequence, min(chunk.end, len(sequence.token_ids)))
        drawing = (sequence for sequence, chunk in chunks.items() if chunk.outputs)
        return {
            sequence: (token_id, math.exp(scored.logprob))
            for sequence, (token_id, scored) in zip(drawing, results, strict=True)
            if token_id >= 0 and scored
        }

    def _prepare(self, sequence: Sequence) -> int:
        """0 if it cannot be followed, or not yet to any profit."""
        if sequence not in self._shadows:
            self._shadows[sequence] = self._new_shadow(sequence)
        own = self._follow(sequence, []).sequence
        if own.is_stale or not own.num_new_tokens:
            self._blocks.release(own)
        if not own.num_new_tokens:
            return 0
        num_read = own.num_computed_tokens if own.blocks else self._blocks.count_cached(own)
        reply_length = min(sequence.num_output_tokens, sequence.num_tokens_to_guess)
        if len(own.token_ids) - num_read > _BACKLOG_PER_TOKEN * reply_length:
            return 0
        has_room = self._blocks.extend(own) if own.blocks else self._blocks.admit(own)
        return own.num_new_tokens if has_room else 0

    def _new_shadow(self, sequence: Sequence) -> _Shadow:
        """It draws with the sequence's own random numbers, so like odds give the same token."""
        request, params = sequence.request, sequence.params
        own_params = SamplingParams(
            temperature=params.temperature,
            top_k=params.top_k,
            top_p=params.top_p,
            min_p=params.min_p,
            logit_bias=params.logit_bias,
            max_tokens=None,
            logprobs=0,
        )
        first = self._readable(sequence.token_ids[:1])
        own_request = EngineRequest(request.request_id, first, own_params, request.cache_salt)
        return _Shadow(Sequence(own_request, sequence.choice, sequence.seed, self._model.info), 1)

    def _follow(self, sequence: Sequence, guesses: list[int]) -> _Shadow:
        """Put the latest tokens and guesses in place of the last ones. Right ones keep their KV."""
        shadow = self._shadows[sequence]
        own, start = shadow.sequence, shadow.num_settled
        tail = self._readable(sequence.token_ids[start:] + guesses)
        pairs = zip(own.token_ids[start:], tail, strict=False)
        num_kept = start + sum(takewhile(bool, (old == new for old, new in pairs)))
        own.token_ids[start:] = tail
        own.num_computed_tokens = min(own.num_computed_tokens, num_kept, len(own.token_ids) - 1)
        shadow.num_settled = len(sequence.token_ids)
        return shadow

    def _readable(self, token_ids: list[int]) -> list[int]:
        """Models with one tokenizer may pad their embeddings to different sizes."""
        size = self._model.info.vocab_size
        return [token_id if token_id < size else 0 for token_id in token_ids]
