"""Regexes, choices, Lark and GBNF, and grammars that are built from pieces."""

import json
import re

import pytest

from hotshoe import RequestError, StructuredOutputs
from hotshoe.text.grammar import SPACE, expression, json_value, marker, text_until
from hotshoe.text.tokenizer import Tokenizer
from tests.structured.helpers import accepts, replies, whole_replies

ARITHMETIC = r"""
    # A rule may span lines, and be named as Lark's first is.
    root  ::= start "=" ( "\u00e9" | "\x41" | "\U0001F600" | "[\"]" )?
    start ::= the-Term ([-+*/] the-Term){0, 2}
    the-Term ::= [1-9] [0-9]{2}
        | "(" start ")"
        |
"""
NESTED_LISTS = """
?start: list
list: "[" (item ("," item)*)? "]"
item: INT | list
INT: /0|[1-9][0-9]{0,2}/
"""
CHOICES = ["", "yes", "yes, but", 'a"b\\', "a|b.*", "日本語 😀", "\x7f\n", "<|im_end|>"]


@pytest.mark.parametrize(
    "regex", ["", r"^\d{3}-\w{2,4}$", r"a/b\/c\n[^a-z]é?", "(?i)yes|no", "a\nb", r"\S\s.[😀-😎]"]
)
def test_replies_match_their_regex(llm, regex):
    for text in whole_replies(llm, {"regex": regex}):
        assert re.fullmatch(regex, text, re.ASCII)


def test_every_choice_and_nothing_else_is_given(llm):
    texts = whole_replies(llm, {"choice": CHOICES}, n=200, temperature=100, logit_bias=None)
    assert set(texts) == set(CHOICES)


def test_there_may_be_many_choices(llm):
    choices = [f"item {number}" for number in range(10_000)]
    assert set(whole_replies(llm, {"choice": choices})) <= set(choices)


def test_replies_follow_a_lark_grammar(llm):
    for text in whole_replies(llm, {"grammar": NESTED_LISTS}):
        assert isinstance(json.loads(text), list)


@pytest.mark.parametrize("saved", [ARITHMETIC, "\ufeff" + ARITHMETIC.replace("\n", "\r\n")])
def test_gbnf_means_what_it_does_to_llama_cpp(saved):
    for text in ["123=", "(100/200)-999=é", "=A", "+=😀", '()=["]']:
        assert accepts({"grammar": saved}, text)
    for text in ["12=", "100,100=", "(100=", "100+100+100+100=", "=e"]:
        assert not accepts({"grammar": saved}, text)


@pytest.mark.parametrize(
    ("gbnf", "good", "bad"),
    [
        ('root ::= word "s"\nword ::= [a-z]+', "cats", "cat"),
        ('root ::= [a-z]+ "s" | [0-9]{2} "!"? | "(" root root ")"', "(12(12!cats))", "(cat12)"),
        ('root ::= "<" .* ">"', "<a\n>>", "<a"),
        (r"root ::= [^\]\\/&&~-]+", "a[^", "a-"),
        ('root ::= <a> "x" !<[256]>', [256, ord("x"), 257], [256, ord("x"), 256]),
    ],
)
def test_corners_of_gbnf(gbnf, good, bad):
    assert accepts({"grammar": gbnf}, good)
    assert not accepts({"grammar": gbnf}, bad)


@pytest.mark.parametrize(
    ("structure", "good", "bad"),
    [
        ({"json": {"$ref": "#/$defs/a", "$defs": {"a": {"type": "array"}}}}, "[1, {}]", "{}"),
        ({"json_object": True}, '{\n  "a": 1\n}', "{" + " " * 50 + "}"),
        ({"regex": "a|b+"}, "bb", "ab"),
        ({"choice": ["a", "ab"]}, "ab", "b"),
        ({"grammar": NESTED_LISTS}, "[[1],2]", "[01]"),
        ({"grammar": ARITHMETIC}, "100=", "100"),
    ],
)
def test_any_structure_can_follow_free_thinking(tiny_model, structure, good, bad):
    tokenizer = Tokenizer((tiny_model / "tokenizer.json").read_text())
    answer = f"{SPACE} {expression(StructuredOutputs(**structure))}"
    for end, end_ids in (("</think>", list(b"</think>")), ("<|endoftext|>", [256])):
        grammar = {"grammar": f"start: {text_until(end, tokenizer)} {answer}"}
        for thought in (b"", b"</th {\n"):
            assert accepts(grammar, [*thought, *end_ids, *f"\n\n{good}".encode()])
            assert not accepts(grammar, [*thought, *end_ids, *bad.encode()])
            assert not accepts(grammar, [*thought, *good.encode()])


def test_a_special_token_is_drawn_only_where_it_is_named(llm, tiny_model):
    tokenizer = Tokenizer((tiny_model / "tokenizer.json").read_text())
    value = json_value({"type": "string", "maxLength": 20})
    grammar = f"start: {marker('<|im_start|>', tokenizer)} {value} {marker('</a>', tokenizer)}"
    eager = dict.fromkeys([256, 257, 258, 300], 100)
    for reply in replies(llm, {"grammar": grammar}, logit_bias=eager):
        assert (reply.token_ids[0], reply.token_ids[-1]) == (257, 258)
        assert isinstance(json.loads(bytes(reply.token_ids[1:-1]).removesuffix(b"</a>")), str)


@pytest.mark.parametrize(
    ("structure", "reason"),
    [
        ({}, "exactly one of .* got none"),
        ({"regex": "a", "json_object": True}, "json_object and regex"),
        ({"choice": []}, "one or more strings"),
        ({"choice": [1]}, "one or more strings"),
        ({"regex": 1}, "must be a string"),
        ({"regex": "(a"}, "unclosed group"),
        ({"regex": r"(a)\1"}, "backreferences"),
        ({"regex": "a\\"}, "ends in a backslash"),
        ({"regex": "a" * 70_000}, "limit of 65536"),
        ({"choice": ["a" * 2**10] * 2**10}, "limit of 524288"),
        ({"grammar": " " * 2**21}, "limit of 1048576"),
        ({"grammar": ""}, "no start rule"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": "start: <|unknown|>"}, "unknown special token"),
        ({"grammar": "start: <[320]>"}, "320"),
        ({"grammar": 'start: start "a"'}, "allows no reply"),
        ({"grammar": 'other ::= "a"'}, "no rule named 'root'"),
        ({"grammar": 'root ::= "a"\nroot ::= "b"'}, "twice"),
        ({"grammar": 'root ::= "a"\n  "b'}, "line 2"),
        ({"grammar": r"root ::= [\d]"}, "escape"),
        ({"grammar": r'root ::= "\U00110000"'}, "beyond Unicode"),
        ({"grammar": 'root ::= ("a"'}, "never closed"),
        ({"grammar": 'root ::= "a")'}, "line 1"),
        ({"grammar": 'root ::= "a" | *'}, "line 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_give_the_reason(llm, structure, reason):
    with pytest.raises(RequestError, match=reason):
        replies(llm, structure)
