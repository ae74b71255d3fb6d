"""One choice of one request, and the piece of it that a step runs."""

import hashlib
import itertools
from dataclasses import dataclass

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from hotshoe.engine.edits import Editor
from hotshoe.messages import EngineRequest, FinishReason, ModelInfo, TokenLogprobs

_arrivals = itertools.count()


@dataclass(eq=False)
class Pace:
    """How fast a grammar's masks come. The sequences whose matchers share a lexer share this."""

    seconds: float = 0.0
    is_slow: bool = False
    is_held: bool = False
    """Another thread has their matchers, so no step may run them."""


class Sequence:
    def __init__(self, request: EngineRequest, choice: int, seed: int, model: ModelInfo) -> None:
        self.request = request
        self.params = params = request.params
        self.choice = choice
        self.group = request.request_id if request.group is None else request.group
        self.arrival = next(_arrivals)
        self.token_ids = list(request.prompt_token_ids)
        """While a draw is under way, the last is `~row`, of that draw's rows."""
        self.num_prompt_tokens = len(self.token_ids)
        self.max_length = model.max_model_len
        if params.max_tokens is not None:
            self.max_length = min(self.max_length, self.num_prompt_tokens + params.max_tokens)
        # Under a grammar, `ignore_eos` only puts the end off for as long as it can.
        endless = params.ignore_eos and not params.structured_outputs
        eos_token_ids = () if endless else model.eos_token_ids
        self.stop_token_ids = {*eos_token_ids, *(params.stop_token_ids or ())}
        self.prompt_logprobs: list[TokenLogprobs] = []
        self.seed = seed
        self.is_dropped = False
        """It has finished or been aborted, though a step under way may still hold it."""

        self.editor: Editor | None = None
        self.allowed: NDArray[np.int32] | None = None
        """The mask of `allowed_token_ids`."""
        self.matcher: LLMatcher | None = None
        self._num_matched_tokens = self.num_prompt_tokens
        self.pace = Pace()
        self.early_mask: NDArray[np.int32] | None = None
        """The matcher's mask for the next draw, if it has been computed."""
        self.mask_seconds = 0.0
        """The CPU time of the last mask that was timed."""

        self.num_computed_tokens = 0
        """How many leading tokens have their K and V in `blocks`."""
        self.num_cached_tokens: int | None = None
        """The prefix-cache hit when the sequence first ran."""
        self.num_uncached_tokens: int | None = None
        self.blocks: list[int] = []
        self.block_keys: list[bytes] = []
        self.num_offered_blocks = 0
        """How many leading blocks the prefix cache has been told of."""
        self.num_freed_blocks = 0
        """How many leading blocks have left the sliding window, and belong to it no more."""
        self._short_length = model.short_length or model.max_model_len
        self.position_shift = self._wanted_shift

    @property
    def _wanted_shift(self) -> int:
        return self._short_length if len(self.token_ids) > self._short_length else 0

    @property
    def is_stale(self) -> bool:
        """It has grown long since its keys were rotated, and must be computed again."""
        return self.position_shift != self._wanted_shift and self.num_new_tokens > 0

    def forget_cache(self) -> None:
        if self.position_shift != self._wanted_shift:
            self.position_shift, self.block_keys = self._wanted_shift, []
        self.blocks = []
        self.num_computed_tokens = self.num_offered_blocks = self.num_freed_blocks = 0

    def take_unmatched_tokens(self) -> list[int]:
        """Those that the matcher has yet to be given."""
        start, self._num_matched_tokens = self._num_matched_tokens, len(self.token_ids)
        return self.token_ids[start:]

    @property
    def num_known_tokens(self) -> int:
        return len(self.token_ids) - (self.token_ids[-1] < 0)

    @property
    def known_token_ids(self) -> list[int]:
        return self.token_ids[:-1] if self.token_ids[-1] < 0 else self.token_ids

    @property
    def num_new_tokens(self) -> int:
        """How many a step could compute now. The last token of all is never computed."""
        length = len(self.token_ids)
        if self.pace.is_held or (length >= self.max_length and length > self.num_prompt_tokens):
            return 0
        return length - self.num_computed_tokens

    @property
    def num_tokens_to_guess(self) -> int:
        """How many more could be computed at this position shift, and lead to a token."""
        if self.pace.is_slow:
            return 0
        last = self.max_length - 1
        if not self.position_shift:
            last = min(last, self._short_length)
        return max(last - len(self.token_ids), 0)

    @property
    def num_output_tokens(self) -> int:
        return len(self.token_ids) - self.num_prompt_tokens

    @property
    def first_wanted_position(self) -> int:
        """Logits are still wanted for this position, and each one after it."""
        if self.params.prompt_logprobs is not None and not self.num_output_tokens:
            return len(self.prompt_logprobs)
        return len(self.token_ids) - 1

    @property
    def finish_reason(self) -> FinishReason | None:
        if self.num_output_tokens and self.token_ids[-1] in self.stop_token_ids:
            return "stop"
        return "length" if len(self.token_ids) >= self.max_length else None

    def uniform(self, position: int) -> float:
        """A draw in [0, 1) that depends on seed, choice and position, and on nothing else."""
        key = f"{self.seed} {self.choice} {position}".encode()
        # 24 bits are exact in float32.
        return int.from_bytes(hashlib.blake2b(key, digest_size=3).digest()) / 2**24


# Not frozen, which would triple the time to make one.
@dataclass(slots=True)
class Chunk:
    """Positions `start` up to `end` of a sequence."""

    sequence: Sequence
    start: int
    end: int
    outputs: range
    """The positions whose logits are wanted."""
    guesses: tuple[int, ...] = ()
    """The tokens of its last positions, which the sequence has not reached."""

    @property
    def token_ids(self) -> list[int]:
        return [*self.sequence.token_ids[self.start : self.end], *self.guesses]


def count_tokens(chunks: list[Chunk]) -> int:
    return sum(chunk.end - chunk.start for chunk in chunks)
