"""Picks the logprobs of a reply's text out of those of all its tokens."""

from collections import deque

from hotshoe.server.exchange import Json
from hotshoe.server.openai.logprobs import position
from hotshoe.text.stream import Delta, ScoredToken
from hotshoe.text.tokenizer import Tokenizer


class TextScores:
    """Text lags behind its tokens, and some tokens are reasoning, markers, calls or stops."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._spelled = bytearray()
        self._waiting: deque[tuple[ScoredToken, int, int]] = deque()
        """Tokens, each with where it starts and ends in `_spelled`."""
        self._num_read = 0

    def add(self, delta: Delta) -> None:
        shown = [token for token in delta.scored or () if not token.hidden]
        for token in shown[delta.num_reasoning_tokens :]:
            start = len(self._spelled)
            self._spelled += self._tokenizer.token_bytes(token.token_id)
            self._waiting.append((token, start, len(self._spelled)))

    def skip(self) -> None:
        """What has been added so far is not text."""
        self._waiting.clear()
        self._num_read = len(self._spelled)

    def of(self, text: str) -> list[Json]:
        """For the next piece of text. If it is not spelled whole, all that wait are taken."""
        data, entries = text.encode(), []
        start = self._spelled.find(data, self._num_read)
        self._num_read = len(self._spelled) if start < 0 else start + len(data)
        while self._waiting and self._waiting[0][1] < self._num_read:
            token, _, end = self._waiting.popleft()
            if end > start:
                entries.append(position(token, self._tokenizer))
        return entries
