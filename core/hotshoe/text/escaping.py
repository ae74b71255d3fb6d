"""Keeps users' text from becoming special tokens.

Before a template runs, the first character of each special token in a message is masked. Every
special token in the rendered text is then the template's own. Those are swapped for aliases, the
masks are lifted, and a tokenizer that matches only the aliases encodes the whole text at once:
encoding it in pieces would change how some tokenizers treat the spaces at each cut.

A template that edits a message can still make a special token of its text. `blunted` shows it.
"""

import re
import secrets
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from functools import cached_property, partial
from itertools import groupby
from typing import Any

import tokenizers

from hotshoe.errors import RequestError
from hotshoe.text.aliases import with_aliases
from hotshoe.text.tokenizer import Tokenizer, encode_with

MAX_NESTING = 64

_NEVER = "(?!)"
_AT_END = r"\s*\Z"


def secret_mark() -> str:
    """Secret, so no message can hold it; digits, so filters and normalizers leave it be."""
    return str(2**100 + secrets.randbits(96))


def _by_first_character(words: Iterable[str]) -> list[tuple[str, list[str]]]:
    return [
        (re.escape(first), [word[1:] for word in group])
        for first, group in groupby(sorted(filter(None, words)), key=lambda word: word[0])
    ]


def _any_of(words: list[str], *or_else: str) -> str:
    """A pattern for the longest of `words`. It is a trie, as some models have thousands."""
    branches = [first + _any_of(rest, *or_else) for first, rest in _by_first_character(words)]
    branches += [""] if "" in words else or_else
    return f"(?:{'|'.join(branches) or _NEVER})" if len(branches) != 1 else branches[0]


def _insides(token: str) -> Iterator[str]:
    """`token` without some of the punctuation that it begins with, and any that it ends with."""
    if word := re.search(r"\w(?:.*\w)?", token):
        for start in range(1, word.start() + 1):
            yield from (token[start:end] for end in range(word.end(), len(token) + 1))


def _edited(value: Any, edit: Callable[[str], str], depth: int = 0) -> Any:
    if depth > MAX_NESTING:
        raise RequestError(f"messages nest deeper than the limit of {MAX_NESTING}", "messages")
    if isinstance(value, str):
        return edit(value)
    inner = partial(_edited, edit=edit, depth=depth + 1)
    if isinstance(value, Mapping):
        return {inner(key): inner(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [inner(item) for item in value]
    return value


class Escaper:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._mask_prefix, alias_prefix = secret_mark(), secret_mark()
        self._masked = re.compile(self._mask_prefix + r"(\d{7})")
        self._aliases = {
            token: f"\ue000{alias_prefix}{token_id}\ue001"
            for token, token_id in tokenizer.special_ids.items()
        }
        self._special = re.compile(_any_of(list(self._aliases)))
        # A string that ends partway through a special token could be finished by the next one.
        openings = [
            f"{first}(?={_any_of(rest, _AT_END)})"
            for first, rest in _by_first_character(self._aliases)
        ]
        self._opening = re.compile("|".join(openings) or _NEVER)
        self._insides = {inside for token in self._aliases for inside in _insides(token)}

    def mask(self, value: Any, keywords: Container[str]) -> Any:
        """A copy of JSON-like `value`, none of whose strings holds a special token.

        Nor can a template make one by putting a string in brackets, as some do with the keys of a
        schema. `keywords`, which the template may look for, are spared that second precaution.
        """

        def hidden(match: re.Match[str]) -> str:
            return f"{self._mask_prefix}{ord(match[0]):07}"

        def masked(text: str) -> str:
            if text.strip() in self._insides and text not in keywords:
                return re.sub(r"\S", hidden, text)
            return self._opening.sub(hidden, text)

        return _edited(value, masked)

    def blunted(self, value: Any, markers: Iterable[str]) -> Any:
        """A copy of `value` without the punctuation that special tokens begin with.

        Whatever special tokens a template writes for it are the template's own. `markers`, which
        the template may look for, are kept unless one could grow into a special token.
        """
        firsts = "".join({token[0] for token in self._aliases if not token[0].isalnum()})
        kept = [
            re.escape(marker)
            for marker in sorted(markers)
            if marker.startswith(tuple(firsts))
            and not any(token.startswith(marker) for token in self._aliases)
        ]
        pattern = f"(?!{'|'.join(kept) or _NEVER})[{re.escape(firsts)}]" if firsts else _NEVER
        return _edited(value, partial(re.compile(pattern).sub, "\ufffd"))

    def unmask(self, text: str) -> str:
        return self._masked.sub(lambda match: chr(int(match[1])), text)

    def special_tokens_in(self, text: str) -> list[str]:
        return self._special.findall(text)

    def encode(self, rendered: str) -> list[int]:
        """The ids of a text that was rendered from masked values."""
        plain, written = self.unmask(rendered), self.special_tokens_in(rendered)
        if self.special_tokens_in(plain) == written:
            token_ids = self._tokenizer.encode(plain, add_special_tokens=False)
            # A normalizer can fold look-alike characters into a special token.
            special = self._tokenizer.special_tokens
            if [special[i].content for i in token_ids if i in special] == written:
                return token_ids
        aliased = self.unmask(self._special.sub(lambda match: self._aliases[match[0]], rendered))
        return encode_with(self._alias_tokenizer, aliased, False)

    @cached_property
    def _alias_tokenizer(self) -> tokenizers.Tokenizer:
        """A second copy of the vocabulary, so it is built only when a message calls for it."""
        return with_aliases(self._tokenizer.definition, self._aliases)
