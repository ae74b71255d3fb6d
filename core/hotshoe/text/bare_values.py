"""Arguments that are written with no quotes around strings, so that only a schema can type them."""

import json
from collections.abc import Mapping
from typing import Any

import msgspec

from hotshoe.errors import RequestError
from hotshoe.text.grammar.schema import ref_target

ANNOTATIONS = frozenset(
    {"$comment", "$schema", "default", "deprecated", "description", "examples", "title"}
)

JSON_TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "null": (type(None),),
    "array": (list,),
    "object": (dict,),
}
# Templates print these as Python does, and so models do too.
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


class BareValue:
    """What the schema of a tool's parameters allows for one of them."""

    def __init__(self, parameters: Mapping[str, Any], name: str) -> None:
        self.types: set[type] = set()
        """Those that are written as JSON. A string is, if it has a pattern or the like."""
        self.words: list[str] = []
        """The strings that are listed by `enum` or `const`."""
        self.takes_any_text = False
        self.takes_only_words = True
        properties = parameters.get("properties")
        waiting, seen = [properties.get(name) if isinstance(properties, Mapping) else None], set()
        while waiting:
            if id(schema := waiting.pop()) not in seen:  # References can form a cycle.
                seen.add(id(schema))
                waiting += self._add(schema, parameters)

    @property
    def is_text(self) -> bool:
        return self.takes_any_text and self.types <= {str}

    def as_json(self, text: str) -> str:
        """Text that is no value of an allowed type is passed on as a string."""
        if text not in self.words:
            written = _PYTHON_WORDS.get(text.strip(), text.strip())
            try:
                kind = type(msgspec.json.decode(written))
            except (msgspec.DecodeError, RecursionError, UnicodeError):
                pass
            else:
                if kind in self.types and not (kind is str and self.takes_any_text):
                    return written
        return json.dumps(text, ensure_ascii=False)

    def _add(self, schema: object, root: Mapping[str, Any]) -> list[object]:
        """Returns the schemas that it leads to."""
        match schema:
            case {"$ref": str(pointer)}:
                try:
                    return [ref_target(root, pointer)]
                except RequestError:  # Only a strict tool must have a sound schema.
                    return [None]
            case {"const": value}:
                self._add_listed([value])
            case {"enum": list(values)}:
                self._add_listed(values)
            case {"type": str() | list() as named, **rest}:
                self.takes_only_words = False
                for kind in map(str, [named] if isinstance(named, str) else named):
                    self.types.update(JSON_TYPES.get(kind, ()))
                    self.takes_any_text |= kind == "string" and rest.keys() <= ANNOTATIONS
            case {"anyOf": list(branches)} | {"oneOf": list(branches)} | {"allOf": list(branches)}:
                return branches
            case _:
                self.takes_only_words = False
                self.types.update(*JSON_TYPES.values())
                self.takes_any_text |= not isinstance(schema, dict) or schema.keys() <= ANNOTATIONS
        return []

    def _add_listed(self, values: list[object]) -> None:
        self.words += [value for value in values if isinstance(value, str)]
        others = {type(value) for value in values} - {str}
        self.types |= others
        self.takes_only_words &= not others
