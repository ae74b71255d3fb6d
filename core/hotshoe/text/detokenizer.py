"""Tokens to text, one at a time."""

import codecs
from collections.abc import Iterable

from hotshoe.text.tokenizer import Tokenizer


class Detokenizer:
    """Keeps only the bytes of an unfinished character, so each token costs the same."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._token_bytes = tokenizer.token_bytes
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode

    def push(self, token_id: int) -> str:
        return self._decode(self._token_bytes(token_id))

    def flush(self) -> str:
        """U+FFFD if the text ends inside a character."""
        return self._decode(b"", final=True)


def decode_with_offsets(tokenizer: Tokenizer, token_ids: Iterable[int]) -> tuple[str, list[int]]:
    """The text of `token_ids`, special tokens included, and where each token begins in it."""
    detokenizer = Detokenizer(tokenizer)
    pieces, offsets, length = [], [], 0
    for token_id in token_ids:
        offsets.append(length)
        pieces.append(detokenizer.push(token_id))
        length += len(pieces[-1])
    return "".join(pieces) + detokenizer.flush(), offsets
