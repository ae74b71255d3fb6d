"""Finds out, by running it, whether a model gives in Hotshoe's batches what it gives alone.

Alone, each sequence runs whole, on transformers' own attention. Together, the sequences are cut
into chunks that share a row, and only attention remembers the earlier ones.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from hotshoe.spec import Attention, WithdrawnError
from hotshoe_transformers.attention import IMPLEMENTATION, Needs, UnbuiltMask, attending
from hotshoe_transformers.skeleton import Skeleton
from hotshoe_transformers.watch import Place, Review, Watch

# Two sequences, and a lone token at the end of the context.
_LENGTHS = (9, 5)
_LONE = sum(_LENGTHS)
_SEQUENCES = torch.repeat_interleave(torch.tensor([*_LENGTHS, 1]))
"""Which one each token belongs to."""
_STEPS = ([9, 10, 11, 0, 1, 2, 3], [4, 5, 6, 7, 8, 12], [13])
"""The tokens of each."""
_TOLERANCE = 1e-4
_LOGITS = ("head", 0)


class _LongPast(DynamicCache):  # type: ignore[misc]
    """Says that many tokens have gone before, and keeps none."""

    length: int

    def get_seq_length(self, *_: Any, **__: Any) -> int:
        return self.length

    def update(self, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return key, value


class Rehearsal:
    def __init__(self, skeleton: Skeleton, num_positions: int) -> None:
        self.watch = Watch(skeleton.model)
        self.needs: list[Attention] = []
        """Of each call to attention in a step, in order."""
        self.callers: list[nn.Module] = []
        """The module that makes each."""
        self.vocab_size = 0
        self._skeleton = skeleton
        self._num_positions = num_positions = max(num_positions, max(_LENGTHS))
        self._positions = torch.cat(
            [*map(torch.arange, _LENGTHS), torch.tensor([num_positions - 1])]
        )
        self._token_ids = 11 + 3 * torch.arange(len(_SEQUENCES))
        self._alone: dict[Place, Tensor] = {}
        self._past: dict[int, Tensor] = {}

    def run(self) -> None:
        """Raises `WithdrawnError` unless the model can be served."""
        try:
            self._run()
        except WithdrawnError:
            raise
        except Exception as error:
            where = self.watch.running[-1] if self.watch.running else "model"
            if UnbuiltMask.__name__ in str(error):
                raise WithdrawnError(
                    f"its {where} works on the attention mask itself, and does not leave it to "
                    "transformers' attention interface"
                ) from error
            reason = f"{type(error).__name__}: {error}".splitlines()[0]
            raise WithdrawnError(f"its {where} fails in a ragged batch ({reason})") from error

    def _run(self) -> None:
        # What reaches the attention function gives the plainest reasons.
        self._skeleton.use_attention(IMPLEMENTATION)
        self._together(_STEPS[0], lambda place, result: result)
        self._skeleton.use_attention("eager")
        self._run_alone()
        self._skeleton.use_attention(IMPLEMENTATION)
        fault = (
            "gives other results in a ragged, chunked batch than for each sequence alone: it has "
            "recurrent or convolutional state, or positions or attention of its own"
        )
        for rows in _STEPS:
            self._together(rows, partial(self._compare, rows, fault))

        rows = [0, 1, 2, 3]
        # A request may hold any id, and a kernel would read past a table that is too short for it.
        self._token_ids[_LONE] = self.vocab_size - 1
        fault = (
            "depends on the longest sequence in the batch, as LongRoPE does: lower max_model_len "
            "to the model's original context length"
        )
        self._together([*rows, _LONE], partial(self._compare, rows, fault))
        # No cache is passed when serving, so the positions must be all that tells of the past.
        fault = "takes positions from the length of its cache"
        for name in sorted({"cache", "past_key_values"} & set(self._skeleton.parameters))[:1]:
            cache = _LongPast()
            cache.length = self._num_positions - len(rows)
            self._together(rows, partial(self._compare, rows, fault), **{name: cache})

    def _run_alone(self) -> None:
        results: dict[Place, list[Tensor]] = defaultdict(list)

        def keep(place: Place, result: Tensor) -> Tensor:
            results[place].append(result.clone())
            return result

        for rows in torch.arange(_LONE).split(_LENGTHS):
            self._step(rows.tolist(), keep)
        while results:
            place, parts = results.popitem()
            if len(parts) == 2 and parts[0].shape[1] == parts[1].shape[1]:
                self._alone[place] = torch.cat(parts)
        self.vocab_size = self._alone[_LOGITS].shape[1]

    def _compare(self, rows: Sequence[int], fault: str, place: Place, result: Tensor) -> Tensor:
        """The model goes on from the expected result, so rounding does not grow with its depth."""
        if result.dtype == torch.bool or place not in self._alone:
            return result
        if result.shape[1] != self._alone[place].shape[1]:
            return result
        expected = self._alone[place][rows]
        error, size = (x.abs().float().norm() for x in (result[: len(rows)] - expected, expected))
        if not error <= _TOLERANCE * size:
            raise WithdrawnError(f"its {place[0]} {fault}")
        return torch.cat([expected, result[len(rows) :]])

    def _step(self, rows: Sequence[int], review: Review, **inputs: Any) -> None:
        with self.watch.step(len(rows), review):
            every = torch.arange(len(rows))
            review(_LOGITS, self._skeleton.logits(self._token_ids[rows], every, **inputs))

    def _together(self, rows: Sequence[int], review: Review, **inputs: Any) -> None:
        reader, needs = Needs(len(rows), self._num_positions), list[Attention]()
        self.callers = []

        def attend(
            module: nn.Module,
            query: Tensor,
            key: Tensor,
            value: Tensor,
            mask: object,
            options: Mapping[str, Any],
        ) -> Tensor:
            needs.append(need := reader.of(query, key, value, mask, options))
            self.callers.append(module)
            empty = key.new_zeros(2, key.shape[1], len(_SEQUENCES), key.shape[3])
            past = self._past.setdefault(len(needs), empty)
            past[:, :, rows] = torch.cat([key, value])
            return self._attend(need, query[0], past, rows)

        with attending(attend):
            self._step(rows, review, position_ids=self._positions[None, rows], **inputs)
        if not needs:
            raise WithdrawnError("none of its layers uses transformers' attention interface")
        if self.needs not in ([], needs):
            raise WithdrawnError("its attention changes with the batch")
        self.needs = needs

    def _attend(self, need: Attention, query: Tensor, past: Tensor, rows: Sequence[int]) -> Tensor:
        keys, values = past.repeat_interleave(need.num_heads // need.cache.num_kv_heads, dim=1)
        scores = query @ keys.mT * need.scale
        if need.soft_cap:
            scores = need.soft_cap * (scores / need.soft_cap).tanh()
        distances = self._positions[rows, None] - self._positions
        visible = (_SEQUENCES[rows, None] == _SEQUENCES) & (distances >= 0)
        visible &= distances < (need.cache.window or self._num_positions)
        attended: Tensor = scores.masked_fill(~visible, -torch.inf).softmax(2) @ values
        return attended.transpose(0, 1).contiguous()[None]
