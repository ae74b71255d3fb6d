"""Text to token ids, and each token's bytes."""

import re
from collections.abc import Sequence
from functools import cached_property

import tokenizers

from hotshoe.errors import CheckpointError, RequestError

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a visible byte as itself, and the others as U+0100 onwards."""
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)).difference(visible))
    return {chr(b): b for b in visible} | {chr(0x100 + i): b for i, b in enumerate(others)}


_BYTE_OF = _byte_level_alphabet()


def load_backend(definition: str) -> tokenizers.Tokenizer:
    try:
        backend = tokenizers.Tokenizer.from_str(definition)
    except Exception as error:  # The library raises nothing narrower.
        raise CheckpointError(
            f"the model's tokenizer cannot be read ({error}): "
            "download it again, or upgrade the tokenizers package"
        ) from error
    # Some checkpoints keep these from training, and they would change prompts silently.
    backend.no_truncation()
    backend.no_padding()
    return backend


def encode_with(backend: tokenizers.Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
    return encode_all(backend, [text], add_special_tokens, "prompt")[0]


def encode_all(
    backend: tokenizers.Tokenizer, texts: Sequence[str], add_special_tokens: bool, param: str
) -> list[list[int]]:
    try:
        for text in texts:
            text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(f"the prompt is not valid Unicode: {error}", param) from None
    # Unlike `encode`, the batch call releases the GIL.
    encodings = backend.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
    return [encoding.ids for encoding in encodings]


class Tokenizer:
    def __init__(self, definition: str) -> None:
        self.definition = definition
        self._backend = load_backend(definition)
        self._added = self._backend.get_added_tokens_decoder()
        self.special_tokens: dict[int, tokenizers.AddedToken] = {
            token_id: token for token_id, token in self._added.items() if token.special
        }
        self.special_ids: dict[str, int] = {t.content: i for i, t in self.special_tokens.items()}
        self._is_byte_level = self._spell("\u0120") == " "
        self._has_byte_tokens = self._spell("<0x41>") == "A"
        self._bytes: dict[int, bytes] = {}

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Special tokens in `text` are matched, and a BOS that it starts with is not doubled."""
        token_ids = encode_with(self._backend, text, add_special_tokens)
        if add_special_tokens and self._bos is not None and token_ids[:2] == [self._bos] * 2:
            del token_ids[0]
        return token_ids

    def offsets(self, text: str, num_tokens: int) -> list[int]:
        """Where in `text` each of the `num_tokens` tokens that `encode` gave begins."""
        [encoding] = self._backend.encode_batch([text])
        starts, previous_end = [], 0
        for start, end in encoding.offsets[-num_tokens:]:
            # Some tokenizers leave a token's leading space out of its span.
            starts.append(min(start, previous_end) if end else previous_end)
            previous_end = max(end, previous_end)
        return starts

    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds to a text that it continues. It may be part of a character."""
        known = self._bytes.get(token_id)
        if known is None:
            known = self._bytes[token_id] = self._find_bytes(token_id)
        return known

    def token_label(self, token_id: int) -> str:
        """The token's text or, for part of a character, its bytes as OpenAI writes them."""
        data = self.token_bytes(token_id)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    @cached_property
    def longest_token(self) -> int:
        """No token covers more characters than this."""
        return max(map(len, self._backend.get_vocab()))

    @cached_property
    def _bos(self) -> int | None:
        encoding = self._backend.encode("a")
        return encoding.ids[0] if encoding.special_tokens_mask[:1] == [1] else None

    def _spell(self, token: str) -> str:
        decoder = self._backend.decoder
        # A decoder drops the leading space of a text, so the token must not come first.
        return " " + token if decoder is None else str(decoder.decode(["a", token])[1:])

    def _find_bytes(self, token_id: int) -> bytes:
        token: str | None = self._backend.id_to_token(token_id)
        if token is None:
            return b""
        if self._has_byte_tokens and (match := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(match[1])
        if token_id in self.special_tokens:
            return str(self._added[token_id].content).encode()
        if not self._is_byte_level:
            return self._spell(token).encode()
        if token_id in self._added or not _BYTE_OF.keys() >= set(token):
            return token.encode()
        return bytes(_BYTE_OF[character] for character in token)
