"""Where to cut a grammar of characters into terminals, so that its language stays the same.

Long terminals are matched many times faster than single characters. But llguidance's lexer runs
all allowed terminals at once, never backs up, and ends them only at a byte that none can take. So
if one reading of a text has a cut before some byte, every other reading needs one there too.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from sys import maxunicode
from typing import NamedTuple, TypeVar

_MAX_STEPS = 500_000
_MAX_DEPTH = 100
_MAX_INLINED = 50_000
_ENDLESS = ("*", "+")
_T = TypeVar("_T")

Ranges = tuple[tuple[int, int], ...]
"""Each has its first and its last value."""

SPECIAL: Ranges = ((maxunicode + 1, maxunicode + 1),)
"""Stands for any special token."""


class Character(NamedTuple):
    pattern: str
    ranges: Ranges


@dataclass(eq=False)
class Rule:
    """A named rule, a group, or something repeated."""

    alternatives: list[list["Rule | Character"]] = field(default_factory=lambda: [[]])
    repeat: str = ""


Joint = Rule | tuple[Rule, int, int]
"""Where a cut can fall: the gap before an item, as (rule, alternative, item), or a rule itself.
A rule that is cut is no terminal, so it is cut between its repeats too."""


def expose_runs(rules: list[Rule]) -> None:
    """Rewrites `node*`, where `node ::= [^<]+ | tag`, as `([^<]+ | tag)*`. There it is plain that
    one run of text need never follow another, so that the run can be a terminal."""
    inlined = 0
    for rule in rules:
        if rule.repeat not in _ENDLESS:
            continue
        pending, opened, alternatives = list(rule.alternatives), set(), []
        for items in pending:
            inlined += len(items) + 1
            if inlined > _MAX_INLINED:
                return
            if len(items) != 1 or not isinstance(only := items[0], Rule) or only.repeat:
                alternatives.append(items)
            elif only not in opened:
                pending += only.alternatives
                opened.add(only)
        if any(map(_is_run, alternatives)):
            rule.alternatives = alternatives


def _is_run(items: list[Rule | Character]) -> bool:
    return len(items) == 1 and isinstance(items[0], Rule) and items[0].repeat in _ENDLESS


def cuts(root: Rule, rules: list[Rule]) -> set[Joint]:
    gaps_beside: dict[Rule, list[tuple[Rule, int, int]]] = defaultdict(list)
    for rule in rules:
        for number, items in enumerate(rule.alternatives):
            for at, item in enumerate(items):
                if isinstance(item, Rule):
                    gaps_beside[item] += (rule, number, at), (rule, number, at + 1)
    recursive = _recursive(rules, gaps_beside)
    try:
        ties = _Readings(root, recursive).ties() if root in recursive else {}
    except _TooIntricateError:
        return {joint for rule in rules for joint in _joints(rule)}
    found: set[Joint] = set()
    pending: list[Joint] = list(recursive)
    while pending:
        if (joint := pending.pop()) not in found:
            found.add(joint)
            pending += gaps_beside[joint] if isinstance(joint, Rule) else [joint[0]]
            pending += ties.get(joint, ())
    return found


def _joints(rule: Rule) -> Iterator[Joint]:
    yield rule
    for number, items in enumerate(rule.alternatives):
        yield from ((rule, number, at) for at in range(len(items)))


def _recursive(
    rules: list[Rule], gaps_beside: dict[Rule, list[tuple[Rule, int, int]]]
) -> set[Rule]:
    """The rules that lead to recursion, or to a special token: no terminal can hold either."""
    needs = {
        rule: {
            item
            for items in rule.alternatives
            for item in items
            if isinstance(item, Rule) or item.ranges == SPECIAL
        }
        for rule in rules
    }
    regular = [rule for rule in rules if not needs[rule]]
    for rule in regular:
        for user in {gap[0] for gap in gaps_beside[rule]}:
            needs[user].remove(rule)
            if not needs[user]:
                regular.append(user)
    return set(rules).difference(regular)


class _TooIntricateError(Exception):
    pass


@dataclass(eq=False, slots=True)
class _Place:
    """One use of a character or, with no ranges, the way into or out of a recursive rule."""

    ranges: Ranges | None = None
    onward: list[tuple[Joint, list["_Place"]]] = field(default_factory=list)


class _Span(NamedTuple):
    first: list[_Place]
    last: list[_Place]
    may_be_empty: bool


class _Readings:
    """A finite automaton with the readings of every text. It has a few more, which can only add
    cuts: repeats are not counted, and a recursive rule may return to any of its uses."""

    def __init__(self, root: Rule, recursive: set[Rule]) -> None:
        self._root = root
        self._steps = 0
        self._ties: dict[Joint, set[Joint]] = defaultdict(set)
        self._doors = {rule: (_Place(), _Place()) for rule in recursive}
        for rule, (way_in, way_out) in self._doors.items():
            body = self._body(rule, 0)
            self._link([way_in], rule, body.first + [way_out] * body.may_be_empty)
            self._link(body.last, rule, [way_out])

    def ties(self) -> dict[Joint, set[Joint]]:
        """For each joint, those that must be cut if it is."""
        states = [frozenset(self._doors[self._root][:1])]
        seen = set(states)
        for state in states:
            joints: dict[Ranges, set[Joint]] = defaultdict(set)
            places: dict[Ranges, set[_Place]] = defaultdict(set)
            for joint, place in self._moves(state):
                if place.ranges:
                    self._spend(len(place.ranges))
                    joints[_first_bytes(place.ranges)].add(joint)
                    places[place.ranges].add(place)
            for rivals in self._overlaps(joints):
                self._tie(rivals)
            unseen = self._overlaps(places) - seen
            seen |= unseen
            states += unseen
        return self._ties

    def _moves(self, state: frozenset[_Place]) -> Iterator[tuple[Joint, _Place]]:
        pending, passed = list(state), set()
        for source in pending:
            for joint, places in source.onward:
                self._spend(len(places) + 1)
                for place in places:
                    # Any way through a door is cut, as the root is.
                    yield (self._root if source.ranges is None else joint), place
                    if place.ranges is None and place not in passed:
                        passed.add(place)
                        pending.append(place)

    def _overlaps(self, takers: dict[Ranges, set[_T]]) -> set[frozenset[_T]]:
        """For each value in any of the ranges, all that take it."""
        edges = sorted({e for ranges in takers for low, high in ranges for e in (low, high + 1)})
        groups: dict[int, set[_T]] = defaultdict(set)
        for ranges, members in takers.items():
            for low, high in ranges:
                indices = range(bisect_left(edges, low), bisect_left(edges, high + 1))
                self._spend(len(indices) * len(members) + 1)
                for index in indices:
                    groups[index] |= members
        return set(map(frozenset, groups.values()))

    def _body(self, rule: Rule, depth: int) -> _Span:
        if depth > _MAX_DEPTH:
            raise _TooIntricateError
        spans = [self._sequence(rule, number, depth) for number in range(len(rule.alternatives))]
        first = [place for span in spans for place in span.first]
        last = [place for span in spans for place in span.last]
        if rule.repeat not in ("", "?"):
            for items, span in zip(rule.alternatives, spans, strict=True):
                onward = first
                if rule.repeat in _ENDLESS and _is_run(items):
                    # Two runs in a row can be read as one, and the lexer reads them so.
                    self._spend(len(first) + len(spans))
                    onward = [p for other in spans if other is not span for p in other.first]
                self._link(span.last, rule, onward)
        optional = rule.repeat.lstrip("{0")[:1] in ("?", "*", ",", "}")
        return _Span(first, last, optional or any(span.may_be_empty for span in spans))

    def _sequence(self, rule: Rule, number: int, depth: int) -> _Span:
        first, last, empty = _Span([], [], True)
        items = rule.alternatives[number]
        self._spend(1)
        for at, item in enumerate(items):
            span = self._item(item, depth)
            self._spend(len(span.first) + len(span.last))
            self._link(last, (rule, number, at), span.first)
            if span.may_be_empty and 0 < at < len(items) - 1:
                # A reading that skips the item crosses both gaps at once.
                self._tie([(rule, number, at), (rule, number, at + 1)])
            first += span.first if empty else []
            last = last + span.last if span.may_be_empty else span.last
            empty &= span.may_be_empty
        return _Span(first, last, empty)

    def _item(self, item: Rule | Character, depth: int) -> _Span:
        if isinstance(item, Character):
            places = [_Place(item.ranges)]
            return _Span(places, places, False)
        if item in self._doors:
            way_in, way_out = self._doors[item]
            return _Span([way_in], [way_out], False)
        return self._body(item, depth + 1)

    def _link(self, sources: list[_Place], joint: Joint, targets: list[_Place]) -> None:
        self._spend(len(sources))
        for source in sources:
            source.onward.append((joint, targets))

    def _tie(self, joints: Iterable[Joint]) -> None:
        for one, other in pairwise(joints):
            self._ties[one].add(other)
            self._ties[other].add(one)

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MAX_STEPS:
            raise _TooIntricateError


def _first_bytes(ranges: Ranges) -> Ranges:
    return tuple((_first_byte(low), _first_byte(high)) for low, high in ranges)


def _first_byte(code: int) -> int:
    return 0xFF if code > maxunicode else chr(code).encode(errors="surrogatepass")[0]
