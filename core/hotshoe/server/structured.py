"""Structured output, as OpenAI's, vLLM's and llama.cpp's clients ask for it."""

from reprlib import repr as brief
from typing import Any

from hotshoe.errors import RequestError
from hotshoe.params import StructuredOutputs
from hotshoe.server.body import Body

# Fields of the body that hold one field of `StructuredOutputs`.
_SHORTHANDS = {
    "guided_json": "json",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
    "json_schema": "json",
    "grammar": "grammar",
}
CONSTRAINT_FIELDS = ("response_format", "structured_outputs", *_SHORTHANDS)


def structured_outputs(body: Body) -> StructuredOutputs | None:
    """What the reply must be, whichever field says so."""
    if body.get("guided_whitespace_pattern") is not None:
        raise _unsupported("guided_whitespace_pattern", "guided_whitespace_pattern")
    asked = {}
    for name in CONSTRAINT_FIELDS:
        if (value := body.get(name)) is not None and (fields := _read(name, value)):
            try:
                asked[name] = StructuredOutputs(**fields)
            except RequestError as error:
                raise RequestError(f"invalid {name}: {error}", name) from None
    if len(asked) > 1:
        raise RequestError(
            f"{' and '.join(asked)} each constrain the reply: send only one", list(asked)[-1]
        )
    return next(iter(asked.values()), None)


def _read(name: str, value: Any) -> dict[str, Any] | None:
    if name in _SHORTHANDS:
        # llama.cpp's clients send an empty grammar to mean none.
        return None if (name, value) == ("grammar", "") else {_SHORTHANDS[name]: value}
    if not isinstance(value, dict):
        raise RequestError(f"{name} must be an object, not {brief(value)}", name)
    if name == "response_format":
        return _response_format(value)
    given = {key: each for key, each in value.items() if each is not None and each is not False}
    if unknown := sorted(given.keys() - set(StructuredOutputs.__struct_fields__)):
        raise _unsupported(f"{name}.{unknown[0][:100]}", name)
    return given


def _response_format(wanted: dict[str, Any]) -> dict[str, Any] | None:
    kind, named = wanted.get("type"), wanted.get("json_schema")
    if kind == "text":
        return None
    if kind not in ("json_object", "json_schema"):
        raise RequestError(
            f"response_format.type must be text, json_object or json_schema, not {brief(kind)}",
            "response_format",
        )
    # llama.cpp takes the schema beside the type.
    schema = (named if isinstance(named, dict) else wanted).get("schema")
    if schema is not None:
        return {"json": schema}
    if kind == "json_schema":
        raise RequestError(
            "response_format has no schema: put it in json_schema.schema", "response_format"
        )
    return {"json_object": True}


def _unsupported(what: str, param: str) -> RequestError:
    return RequestError(f"{what} is not supported: leave it out", param)
