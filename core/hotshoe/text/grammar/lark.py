"""Pieces of a grammar in llguidance's Lark."""

import json
import re
from typing import Any

from llguidance import regex_to_lark

from hotshoe.params import StructuredOutputs
from hotshoe.text.grammar import limits
from hotshoe.text.grammar.gbnf import gbnf_to_lark
from hotshoe.text.grammar.schema import enforceable
from hotshoe.text.tokenizer import Tokenizer

# Enough to indent, and too little for a model to go on writing whitespace.
_WHITESPACE = r"[ \t]|\n{1,2}[ \t]{0,40}"
_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+\s*::=", re.MULTILINE)

SPACE = f"/{_WHITESPACE}/?"
"""Optional, bounded whitespace."""


def whole_grammar(structured: StructuredOutputs) -> str:
    if structured.grammar is None:
        return f"start: {expression(structured)}"
    text = structured.grammar.removeprefix("\ufeff")
    limits.check_size(text, limits.MAX_LARK_BYTES, "the grammar")
    if not _GBNF_RULE.search(text):
        return text
    limits.check_size(text, limits.MAX_GBNF_BYTES, "the grammar")
    return gbnf_to_lark(text)


def expression(structured: StructuredOutputs) -> str:
    """Whatever `structured` allows."""
    if structured.grammar is not None:
        return _nested(whole_grammar(structured))
    if structured.regex is not None:
        return _regex(structured.regex)
    if structured.choice is not None:
        limits.check_size("|".join(structured.choice), limits.MAX_CHOICE_BYTES, "the choice list")
        # As one terminal, any number of choices is one item to the parser.
        choices = " | ".join(map(literal, dict.fromkeys(structured.choice)))
        return _nested(f"start: CHOICE\nCHOICE: {choices}")
    return json_value({"type": "object"} if structured.json is None else structured.json)


def json_value(schema: dict[str, Any] | str) -> str:
    """JSON that fits `schema`, with bounded whitespace inside it."""
    options = {"x-guidance": {"whitespace_pattern": _WHITESPACE}}
    text = json.dumps(enforceable(schema) | options, ensure_ascii=False, separators=(",", ":"))
    # Its text may have spelled, as an escape, what is not a character.
    limits.check_size(text, limits.MAX_LARK_BYTES, "the schema")
    return f"%json {text}"


def literal(text: str) -> str:
    """Exactly `text`, in ordinary tokens."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def marker(text: str, tokenizer: Tokenizer) -> str:
    """The special token that is spelled `text` or, if the model has none, that text."""
    return _special(text, tokenizer) or literal(text)


def text_until(end: str, tokenizer: Tokenizer) -> str:
    """Any text, up to and including the first marker `end`."""
    if special := _special(end, tokenizer):
        return f"(/(?s:.*)/ {special})"
    return _nested(f"start: text\ntext[lazy]: /(?s:.*)/ {literal(end)}")


def _regex(pattern: str) -> str:
    limits.check_size(pattern, limits.MAX_REGEX_BYTES, "the regex")
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:
        raise limits.refusal("the regex ends in a backslash: double it, or remove it")
    return f"/{regex_to_lark(pattern, 'dws')}/" if pattern else '""'


def _special(text: str, tokenizer: Tokenizer) -> str | None:
    return f"<[{tokenizer.special_ids[text]}]>" if text in tokenizer.special_ids else None


def _nested(grammar: str) -> str:
    return f"%lark {{\n{grammar}\n}}"
