"""GBNF, as llama.cpp and vLLM take it, to Lark.

llguidance has a converter, but it garbles Unicode escapes, and refuses rules that span lines.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from reprlib import repr as brief
from sys import maxunicode

from hotshoe.errors import RequestError
from hotshoe.text.grammar.lexing import SPECIAL, Character, Rule, cuts, expose_runs
from hotshoe.text.grammar.limits import refusal

_TOKEN = re.compile(
    r"""(?P<skipped> \s+ | \#[^\r\n]* )
      | (?P<defined> [\w-]+ ) \s* ::=
      | (?P<name> [\w-]+ )
      | (?P<text> "(?: [^"\\] | \\. )*+" )
      | (?P<set> \[(?: [^\]\\] | \\. )*+\] )
      | (?P<special> !?<\[\d+\]> | <[^<>\s]+> )
      | (?P<sign> [()|.] )
      | (?P<repeat> [*+?] | \{ \s*\d+\s* (?: ,\s*\d*\s* )? \} )
      | (?P<unknown> . )""",
    re.VERBOSE | re.DOTALL,
)
_CHARACTER = re.compile(r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)|.", re.DOTALL)
_CONTROLS = dict(zip("abefnrtv0", "\a\b\x1b\f\n\r\t\v\0", strict=True))
_ANY = Character("(?s:.)", ((0, maxunicode),))


def gbnf_to_lark(text: str) -> str:
    root, rules = _parse(text)
    expose_runs(rules)
    cut = cuts(root, rules)
    names = {rule: f"r{index}" if rule in cut else f"T{index}" for index, rule in enumerate(rules)}
    lines = [f"start: {names[root]}"]
    for rule in rules:
        alternatives = []
        for number, items in enumerate(rule.alternatives):
            runs: list[list[Rule | Character]] = [[]]
            for at, item in enumerate(items):
                if at and (rule, number, at) in cut:
                    runs.append([])
                runs[-1].append(item)
            pieces = []
            for run in runs:
                piece = _written(run, names)
                if rule in cut and " " in piece:
                    lines.append(f"T{len(rules) + len(lines)}: {piece}")
                    piece = lines[-1].partition(":")[0]
                pieces.append(piece)
            alternatives.append(" ".join(pieces))
        body = " | ".join(alternatives)
        lines.append(f"{names[rule]}: " + (f"({body}){rule.repeat}" if rule.repeat else body))
    return "\n".join(lines)


def _written(run: list[Rule | Character], names: dict[Rule, str]) -> str:
    if run and isinstance(run[0], Character) and run[0].ranges == SPECIAL:
        return run[0].pattern
    pieces = (names[item] if isinstance(item, Rule) else f"/{item.pattern}/" for item in run)
    # Neighbouring characters become one regex. No pattern has a slash or a space of its own.
    return " ".join(pieces).replace("/ /", "") or '""'


def _parse(text: str) -> tuple[Rule, list[Rule]]:
    """The root, and every rule."""
    named: dict[str, Rule] = defaultdict(Rule)
    defined: dict[str, Rule] = {}
    unnamed: list[Rule] = []
    nest: list[Rule] = []
    repeatable: list[Rule | Character] | None = None
    for match in _TOKEN.finditer(text):
        kind = str(match.lastgroup)
        value = match[kind]
        if kind == "skipped":
            continue
        if kind == "defined" and len(nest) <= 1:
            if value in defined:
                raise refusal(f"the grammar defines {brief(value)} twice: keep one")
            defined[value] = named[value]
            nest, repeatable = [named[value]], None
            continue
        if not nest:
            raise _invalid(text, match.start())
        items = nest[-1].alternatives[-1]
        if value == "|":
            nest[-1].alternatives.append([])
            repeatable = None
            continue
        if value == "(":
            nest.append(Rule())
            repeatable = None
            continue
        if value == ")" and len(nest) > 1:
            unnamed.append(nest.pop())
            repeatable = [unnamed[-1]]
        elif kind == "repeat" and repeatable is not None:
            del items[len(items) - len(repeatable) :]
            unnamed.append(Rule([repeatable], "".join(value.split())))
            repeatable = [unnamed[-1]]
        elif kind == "special":
            unnamed.append(Rule([[Character(value.replace("!<[", "<[^"), SPECIAL)]]))
            repeatable = [unnamed[-1]]
        elif kind == "name":
            repeatable = [named[value]]
        elif kind == "text":
            repeatable = list(map(_character, _CHARACTER.findall(value[1:-1])))
        elif kind == "set" or value == ".":
            repeatable = [_ANY if value == "." else _character_set(value[1:-1])]
        else:
            raise _invalid(text, match.start())
        nest[-1].alternatives[-1] += repeatable
    if len(nest) > 1:
        raise refusal("the grammar has a '(' that is never closed: close it")
    if missing := sorted({"root", *named} - defined.keys()):
        raise refusal(f"the grammar has no rule named {brief(missing[0])}: define it")
    return defined["root"], [*defined.values(), *unnamed]


def _invalid(text: str, at: int) -> RequestError:
    line = text.count("\n", 0, at) + 1
    return refusal(f"the grammar is not valid GBNF on line {line}, at {text[at : at + 20]!r}")


def _character_set(inside: str) -> Character:
    negation = "^" if inside.startswith("^") else ""
    characters, at = _CHARACTER.findall(inside, len(negation)), 0
    pattern, ranges = negation, []
    while at < len(characters):
        is_range = at + 2 < len(characters) and characters[at + 1] == "-"
        ends = list(map(_code, characters[at : at + 3 : 2] if is_range else [characters[at]]))
        pattern += "-".join(map(_escaped, ends))
        ranges.append((ends[0], ends[-1]))
        at += 3 if is_range else 1
    return Character(f"[{pattern}]", tuple(_complement(ranges) if negation else ranges))


def _complement(ranges: list[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    start = 0
    for low, high in sorted([*ranges, *SPECIAL]):
        if start < low:
            yield start, low - 1
        start = max(start, high + 1)


@lru_cache(1024)
def _character(written: str) -> Character:
    code = _code(written)
    return Character(_escaped(code), ((code, code),))


def _code(written: str) -> int:
    if len(written) > 2:
        if (code := int(written[2:], 16)) > maxunicode:
            raise refusal(f"the grammar has the escape {written}, which is beyond Unicode")
        return code
    if len(written) == 2 and written[1].isalnum():
        if written[1] not in _CONTROLS:
            raise refusal(f"the grammar has the escape {written}, which GBNF does not know")
        return ord(_CONTROLS[written[1]])
    return ord(written[-1])


def _escaped(code: int) -> str:
    """As a regex that is safe anywhere."""
    return chr(code) if chr(code).isalnum() else rf"\x{{{code:x}}}"
