"""GBNF has no lexer, so cutting it into terminals must not change what it accepts."""

import random

import pytest

from hotshoe import StructuredOutputs
from hotshoe.text.grammar import GrammarCompiler, Vocabulary, lexing
from hotshoe.text.grammar.lark import whole_grammar
from tests.structured.helpers import accepts

# The last two start with the same byte.
LETTERS = "abéè"
LONGEST = 5
ATOMS = {
    **{f'"{text}"': {text} for text in ["", *LETTERS, "ab", "aa", "ba", "aé", "abè"]},
    "[ab]": set("ab"),
    "[^a]": set("béè"),
    "[b-è]": set("bè"),
    ".": set(LETTERS),
}
REPEATS = {"?": (0, 1), "*": (0, LONGEST), "+": (1, LONGEST), "{2}": (2, 2), "{0,2}": (0, 2)}
BYTES = GrammarCompiler(Vocabulary([*(bytes([b]) for b in range(256)), b"<end>"], [256], [256]))
SUMS = r"""
    root ::= (sum "=" gap atom "\n")+
    sum  ::= atom ("+" atom)*
    atom ::= [a-z0-9]+ gap | "(" sum ")" gap
    gap  ::= [ \n]*
"""


def joined(heads, tails):
    fitting = [[tail for tail in tails if len(tail) <= LONGEST - n] for n in range(LONGEST + 1)]
    return {head + tail for head in heads for tail in fitting[len(head)]}


def random_expression(rng, names, depth):
    """Its GBNF, and a function from the short texts of each rule to its own."""
    kind = rng.choice(
        ["atom", "name", "then", "then", "or", "repeat", "repeat"][: 7 if depth else 2]
    )
    if kind == "name" and names:
        name = rng.choice(names)
        return name, lambda known: known[name]
    if kind in ("atom", "name"):
        atom = rng.choice(list(ATOMS))
        return atom, lambda known: ATOMS[atom]
    left, lefts = random_expression(rng, names, depth - 1)
    if kind == "repeat":
        sign, (least, most) = rng.choice(list(REPEATS.items()))

        def repeated(known):
            once, powers = lefts(known), [{""}]
            for _ in range(most):
                powers.append(joined(powers[-1], once))
            return set().union(*powers[least:])

        return f"({left}){sign}", repeated
    right, rights = random_expression(rng, names, depth - 1)
    if kind == "or":
        return f"({left} | {right})", lambda known: lefts(known) | rights(known)
    return f"{left} {right}", lambda known: joined(lefts(known), rights(known))


def random_grammar(rng):
    """Its GBNF, and all its texts of up to LONGEST letters."""
    uses = {"word": [], "phrase": ["word"], "root": ["word", "phrase", "root"]}
    rules = {name: [random_expression(rng, names, 3)] for name, names in uses.items()}
    rules["root"].append(random_expression(rng, ["word", "phrase"], 2))
    before, known = None, {name: set() for name in rules}
    while known != before:
        before = dict(known)
        for name, rule in rules.items():
            known[name] = set().union(*(texts(known) for _, texts in rule))
    lines = [f"{name} ::= {' | '.join(text for text, _ in rule)}" for name, rule in rules.items()]
    return "\n".join(lines), known["root"]


def accepted_texts(gbnf):
    found = set()
    pending = [("", BYTES.compile(whole_grammar(StructuredOutputs(grammar=gbnf))))]
    for text, matcher in pending:
        if matcher.is_accepting():
            found.add(text)
        for letter in LETTERS if len(text) < LONGEST else "":
            longer, token_ids = matcher.deep_copy(), list(letter.encode())
            if longer.try_consume_tokens(token_ids) == len(token_ids):
                pending.append((text + letter, longer))
    return found


@pytest.mark.parametrize(("grammars", "steps"), [(400, lexing._MAX_STEPS), (20, 0)])
def test_random_grammars_keep_their_language(monkeypatch, grammars, steps):
    monkeypatch.setattr(lexing, "_MAX_STEPS", steps)
    for seed in range(grammars):
        gbnf, texts = random_grammar(random.Random(seed))
        assert accepted_texts(gbnf) == texts, gbnf


@pytest.mark.parametrize(
    ("gbnf", "good", "bad"),
    [
        (SUMS, "a+1= (b) \n\nc=2\n", "a=1"),
        ('root ::= "a" root | "ab" "c" | "b"', "ab", "ac"),
        ('root ::= "é"+ rest\nrest ::= "è" rest?', "ééè", "éé"),
        ('root ::= (<a> | "a"+ | "ab")*', [97, 97, 98, 256, 97], [256, 98]),
        ('root ::= "a"+ rest\nrest ::= "a" <a>', [97, 97, 256], [97, 256]),
    ],
)
def test_a_terminal_leaves_what_must_follow_it(gbnf, good, bad):
    assert accepts({"grammar": gbnf}, good)
    assert not accepts({"grammar": gbnf}, bad)


@pytest.mark.parametrize("marks", ["''", "「」"])
def test_quoted_text_stays_a_terminal_beside_a_rule_that_cannot(marks):
    quoted = f'"{marks[0]}" [^{marks[1]}]* "{marks[1]}"'
    gbnf = f'root ::= {quoted} gap | "(" root gap ")"\ngap ::= " "*'
    lines = whole_grammar(StructuredOutputs(grammar=gbnf)).splitlines()
    assert {"[^" in line: line[0] for line in lines if "*" in line} == {True: "T", False: "r"}


def test_text_between_tags_stays_a_terminal():
    gbnf = 'root ::= node*\nnode ::= text | "<" root ">"\ntext ::= [^<>]+'
    lines = whole_grammar(StructuredOutputs(grammar=gbnf)).splitlines()
    assert [line[0] for line in lines if "[^" in line] == ["T"]
    assert accepts({"grammar": gbnf}, "ab<cd<>e>f")


@pytest.mark.parametrize("body", ["{0} {0}", "{0}"])
def test_a_grammar_that_unfolds_too_far_is_still_converted(body):
    rules = [f"x{n} ::= " + body.format(f"x{n + 1}") for n in range(60 if " " in body else 2000)]
    gbnf = "\n".join(['root ::= x0 root | "b"', *rules, f'x{len(rules)} ::= "a"'])
    assert "\nT" not in whole_grammar(StructuredOutputs(grammar=gbnf))
