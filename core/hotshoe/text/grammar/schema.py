"""Rewrites a JSON Schema into one that llguidance enforces exactly.

A rewrite may rule out replies that the original allows, but never the reverse. llguidance itself
refuses, by name, each keyword that it cannot enforce.
"""

import json
from collections.abc import Iterator, Mapping
from functools import cache, partial
from reprlib import repr as brief
from typing import Any
from urllib.parse import unquote

from hotshoe.text.grammar.formats import rewrite_format
from hotshoe.text.grammar.limits import MAX_SCHEMA_BYTES, MAX_SCHEMA_DEPTH, check_size, refusal

Schema = dict[str, Any]

_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_BRANCHES = ("anyOf", "oneOf", "allOf")
_CHILDREN = ("items", "prefixItems", "additionalItems", "additionalProperties", *_BRANCHES)
_ANNOTATIONS = ("deprecated", "contentSchema", "description", "title", "examples", "default")
_ASKING_NOTHING: dict[str, list[Any]] = {
    "uniqueItems": [False],
    "propertyNames": [True, {}, {"type": "string"}],
}
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
# llguidance holds numbers as doubles, which are exact up to here.
_LARGEST_EXACT = 2**53
_LARGEST_COUNT = 2**31 - 1
_MAX_UNION_STEPS = 100_000


def enforceable(schema: Schema | str) -> Schema:
    root = _private_copy(schema)
    if "x-guidance" in root:
        raise refusal("the schema's keyword 'x-guidance' is not supported: leave it out")
    nodes = list(_subschemas(root))
    if any("$ref" in node for node in nodes) and any(map(_moves_base, nodes[1:])):
        raise refusal("a schema with '$ref' may have '$id' only at its top: remove the others")
    unions = _Unions(root)
    for node in nodes:
        _drop_idle_keywords(node)
        _keep_numbers_exact(node)
        rewrite_format(node)
        unions.settle(node)
        # Even a keyword that llguidance ignores stops it from following a recursive `$ref`.
        node.pop("discriminator", None)
    # Closed objects would pass for disjoint branches of a `oneOf` that a reply fits two of.
    if not any(_merges_objects(node) or "oneOf" in node for node in nodes):
        for node in nodes:
            _close(node)
    return root


def _private_copy(schema: Schema | str) -> Schema:
    too_deep = refusal(f"the schema nests deeper than the limit of {MAX_SCHEMA_DEPTH}: use '$ref'")
    try:
        if not isinstance(schema, str):
            schema = json.dumps(schema, ensure_ascii=False, separators=(",", ":"))
    except RecursionError:
        raise too_deep from None
    except (TypeError, ValueError) as error:
        raise refusal(f"the schema is not JSON: {error}") from None
    check_size(schema, MAX_SCHEMA_BYTES, "the schema")
    try:
        root = json.loads(schema.removeprefix("\ufeff"))
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise refusal(f"the schema is not JSON: {error}") from None
    if not isinstance(root, dict):
        raise refusal(f"the schema must be a JSON object, not {brief(root)}")
    level: list[Any] = [root]
    for _ in range(MAX_SCHEMA_DEPTH):
        level = [each for parent in level for each in _inside(parent) if type(each) in (dict, list)]
    if level:
        raise too_deep
    return root


def _inside(value: Any) -> list[Any]:
    return list(value.values()) if isinstance(value, dict) else _listed(value)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _subschemas(root: Schema) -> Iterator[Schema]:
    """Each one once, `root` first. What is malformed is left for llguidance to name."""
    pending: list[Any] = [root]
    seen = set()
    while pending:
        node = pending.pop()
        if not isinstance(node, dict) or id(node) in seen:
            continue
        seen.add(id(node))
        yield node
        for keyword, value in node.items():
            if keyword in _MAPS:
                pending += _inside(value)
            elif keyword in _CHILDREN:
                pending += _listed(value)
            elif keyword == "$ref":
                pending.append(ref_target(root, value))


def ref_target(root: Mapping[str, Any], reference: Any) -> Any:
    """What a JSON pointer leads to. None for an anchor."""
    if not (isinstance(reference, str) and reference.startswith("#")):
        raise refusal(
            f"the schema's '$ref' {brief(reference)} does not start with '#', and nothing is "
            "fetched: copy its target into '$defs'"
        )
    anchor, *steps = unquote(reference[1:]).split("/")
    node: Any = root
    try:
        for step in steps:
            name = step.replace("~1", "/").replace("~0", "~")
            node = node[int(name) if isinstance(node, list) else name]
    except (LookupError, TypeError, ValueError):
        raise refusal(f"the schema's '$ref' {brief(reference)} leads nowhere: define it") from None
    return None if anchor else node


def _moves_base(node: Schema) -> bool:
    return not str(node.get("$id", "#")).startswith("#")


def _drop_idle_keywords(node: Schema) -> None:
    for keyword in _ANNOTATIONS:
        node.pop(keyword, None)
    for keyword, idle in _ASKING_NOTHING.items():
        if node.get(keyword) in idle:
            del node[keyword]
    if node.get("not") == {}:  # How zod spells "never".
        del node["not"]
        node["enum"] = []


def _keep_numbers_exact(node: Schema) -> None:
    for keyword, direction in _BOUNDS.items():
        if isinstance(bound := node.get(keyword), int | float) and _is_inexact(bound):
            if not bound * direction > 0:
                raise refusal(f"the schema's '{keyword}' must be within 2**53 of zero")
            node[keyword] = direction * _LARGEST_EXACT
    for keyword in ("maxLength", "maxItems", "maxProperties"):
        if isinstance(count := node.get(keyword), int):
            node[keyword] = min(count, _LARGEST_COUNT)
    for keyword in ("const", "enum"):
        if _is_inexact(node.get(keyword)):
            raise refusal(f"numbers in the schema's '{keyword}' must be within 2**53 of zero")


def _is_inexact(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_is_inexact, _inside(value)))
    return isinstance(value, int | float) and not abs(value) <= _LARGEST_EXACT


def _merges_objects(node: Schema) -> bool:
    """Whether one object's properties may be spread over several schemas."""
    num_parts = len(_listed(node.get("allOf", []))) + len(node.keys() & {"anyOf", "oneOf", "$ref"})
    has_own = not node.keys().isdisjoint(("properties", "required", "minProperties"))
    return num_parts + has_own > 1


def _close(node: Schema) -> None:
    """Models ramble when they may add keys, so they may only where the schema says so."""
    properties = node.get("properties")
    if (
        isinstance(properties, dict)
        and properties
        and "minProperties" not in node
        and all(str(name) in properties for name in _listed(node.get("required", [])))
    ):
        node.setdefault("additionalProperties", False)


class _Unions:
    """Turns `oneOf` into `anyOf` where no value fits two branches.

    llguidance does so too, but cannot see through a `$ref`, which is how pydantic writes them.
    """

    def __init__(self, root: Schema) -> None:
        self._target = cache(partial(ref_target, root))
        self._steps_left = _MAX_UNION_STEPS

    def settle(self, node: Schema) -> None:
        if not isinstance(node.get("oneOf"), list) or "anyOf" in node:
            return
        branches = [self._leaves(branch) for branch in node["oneOf"]]
        distinct = {id(leaf): leaf for leaves in branches for leaf in leaves}
        objects = [leaf for leaf in distinct.values() if leaf.get("type") == "object"]
        tags: list[str | None] = [None]
        if objects and isinstance(properties := objects[0].get("properties"), dict):
            self._spend(len(properties))
            named = node.get("discriminator")
            first = named.get("propertyName") if isinstance(named, dict) else None
            tags += sorted(properties, key=lambda name: name != first)
        for tag in tags:
            if self._are_disjoint(branches, tag):
                # A tag with a default is optional in pydantic's schema, but not to its parser.
                for leaf in objects if tag else ():
                    self._spend(len(required := _listed(leaf.get("required", []))))
                    if tag not in required:
                        leaf["required"] = [*required, tag]
                node["anyOf"] = node.pop("oneOf")
                return

    def _are_disjoint(self, branches: list[list[Schema]], tag: str | None) -> bool:
        seen: set[object] = set()
        for leaves in branches:
            marks = {mark for leaf in leaves for mark in self._marks(leaf, tag)}
            if None in marks or marks & seen:
                return False
            seen |= marks
        return True

    def _marks(self, leaf: Schema, tag: str | None) -> Iterator[object]:
        """What tells a leaf's values from others: their type or tag. None if nothing does."""
        kind, properties = leaf.get("type"), leaf.get("properties")
        self._spend(1)
        if kind != "object" or not tag:
            yield ("number" if kind == "integer" else kind) if isinstance(kind, str) else None
            return
        for each in self._leaves(properties.get(tag) if isinstance(properties, dict) else None):
            values = [each["const"]] if "const" in each else _listed(each.get("enum"))
            self._spend(len(values))
            for value in values:
                yield (tag, value) if type(value) in (str, int, bool) else None

    def _leaves(self, node: Any) -> list[Schema]:
        """Schemas such that whatever fits `node` fits one of them."""
        leaves: list[Schema] = []
        pending = [node]
        while pending:
            self._spend(1)
            node = pending.pop()
            if not isinstance(node, dict):
                leaves.append({})
            elif "$ref" in node:
                pending.append(self._target(node["$ref"]))
            elif "type" not in node and (branches := node.get("oneOf") or node.get("anyOf")):
                pending += _listed(branches)
            else:
                leaves.append(node)
        return leaves

    def _spend(self, num_steps: int) -> None:
        self._steps_left -= num_steps
        if self._steps_left < 0:
            raise refusal("the schema's 'oneOf' is circular, or too large to check: use 'anyOf'")
