"""SentencePiece's tokenizer.model, which is a protocol buffer."""

import base64
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
from tokenizers import AddedToken, Tokenizer

from hotshoe.checkpoint.metadata import check_downloaded
from hotshoe.spec import CheckpointError, sentencepiece_bpe

# The numbers of sentencepiece_model.proto: fields of each message, then the values of two enums.
_PIECES, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _TYPE = 1, 2, 3
_MODEL_TYPE, _SPACE_AS_SUFFIX = 3, 24
_CHARSMAP, _ADDS_SPACE, _TRIMS_SPACES, _ESCAPES_SPACES = 2, 3, 4, 5
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
_BPE = 2

_FIXED_BYTES = {1: 8, 5: 4}
"""By wire type."""


def read_sentencepiece(path: Path) -> Tokenizer:
    check_downloaded(path)
    fields = list(_fields(path.read_bytes()))
    trainer, normalizer = (dict(_fields(dict(fields).get(n, b""))) for n in (_TRAINER, _NORMALIZER))
    is_plain = normalizer.get(_ESCAPES_SPACES, True) and not trainer.get(_SPACE_AS_SUFFIX)
    if trainer.get(_MODEL_TYPE) != _BPE or not is_plain:
        raise CheckpointError(
            f"{path} is not a whole SentencePiece model of the usual BPE kind: download it again, "
            "or put a tokenizer.json beside it"
        )
    pieces = [dict(_fields(value)) for number, value in fields if number == _PIECES]
    ids = {piece[_TEXT].decode(): token_id for token_id, piece in enumerate(pieces)}
    types = {text: pieces[token_id].get(_TYPE, _NORMAL) for text, token_id in ids.items()}
    scores = {
        text: struct.unpack("<f", pieces[token_id].get(_SCORE, bytes(4)))[0]
        for text, token_id in ids.items()
        if types[text] == _NORMAL
    }
    unknown = next((text for text in ids if types[text] == _UNKNOWN), None)
    adds_space = bool(normalizer.get(_ADDS_SPACE, True))
    definition = sentencepiece_bpe(ids, scores, unknown, adds_space)
    definition["normalizer"]["normalizers"][:0] = _cleaning(normalizer)

    tokenizer = Tokenizer.from_str(msgspec.json.encode(definition).decode())
    tokenizer.add_special_tokens([text for text in ids if types[text] in (_UNKNOWN, _CONTROL)])
    # Normalizing would put the added space before these too.
    whole = [text for text in ids if types[text] == _USER_DEFINED]
    tokenizer.add_tokens([AddedToken(text, normalized=not adds_space) for text in whole])
    return tokenizer


def _cleaning(normalizer: dict[int, Any]) -> Iterator[dict[str, Any]]:
    if charsmap := normalizer.get(_CHARSMAP):
        yield {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(charsmap).decode()}
    if normalizer.get(_TRIMS_SPACES, True):
        yield {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "}
        yield {"type": "Replace", "pattern": {"Regex": r"\A | \z"}, "content": ""}


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """Each field's number, and its integer or its bytes."""
    at = 0

    def varint() -> int:
        nonlocal at
        value = 0
        for shift in range(0, 70, 7):
            byte, at = message[at], at + 1
            value |= (byte & 127) << shift
            if byte < 128:
                return value
        raise ValueError("a number in tokenizer.model is too long")

    while at < len(message):
        number, wire_type = divmod(varint(), 8)
        if wire_type == 0:
            yield number, varint()
            continue
        size = _FIXED_BYTES.get(wire_type) or varint()
        if (at := at + size) > len(message):
            raise ValueError("tokenizer.model ends too soon")
        yield number, message[at - size : at]
