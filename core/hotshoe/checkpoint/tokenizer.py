"""A folder's tokenizer, with its chat template and its special tokens."""

from collections.abc import Mapping
from typing import Any

import msgspec

from hotshoe.checkpoint.legacy_tokenizer import build_tokenizer
from hotshoe.checkpoint.metadata import read_json, read_text
from hotshoe.spec import CheckpointError, Source, TokenizerSpec

_TEMPLATE_FILES = {
    "default": "chat_template.jinja",
    "tool_use": "additional_chat_templates/tool_use.jinja",
}


class _Token(msgspec.Struct):
    content: str


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


class _Chat(msgspec.Struct):
    chat_template: str | list[_NamedTemplate] | dict[str, str] | None = None


def read_tokenizer(source: Source, config: Mapping[str, Any]) -> TokenizerSpec:
    settings = read_json(source, "tokenizer_config.json")
    if "added_tokens_decoder" not in settings:
        settings |= read_json(source, "special_tokens_map.json")
    try:
        templates, special = _chat_templates(source, settings), _special_tokens(settings)
    except msgspec.ValidationError as error:
        raise CheckpointError(
            f"the tokenizer settings of {source.name} are not valid ({error}): correct them"
        ) from None
    if "tokenizer.json" in source.files:
        definition = read_text(source, "tokenizer.json")
    else:
        definition, special = _built(source, config, settings, special)
    return TokenizerSpec(definition, templates.get("default"), special, templates.get("tool_use"))


def _built(
    source: Source, config: Mapping[str, Any], settings: dict[str, Any], special: dict[str, str]
) -> tuple[str, dict[str, str]]:
    try:
        return build_tokenizer(source, config.get("model_type"), settings, special)
    except CheckpointError:
        raise
    except Exception as error:  # `tokenizers` raises nothing narrower.
        raise CheckpointError(
            f"the tokenizer of {source.name} is damaged ({error}): download it again"
        ) from error


def _chat_templates(source: Source, settings: Mapping[str, Any]) -> dict[str, str]:
    """By name. As in transformers, chat_template.jinja replaces all those in the settings."""
    own = {name: read_text(source, f) for name, f in _TEMPLATE_FILES.items() if f in source.files}
    if "default" in own:
        return own
    if settings.get("chat_template") is None:
        # Where the processor of a multimodal model keeps it.
        settings = read_json(source, "chat_template.json")
    stored = msgspec.convert(settings, _Chat).chat_template
    if isinstance(stored, list):
        stored = {each.name: each.template for each in stored}
    return ({"default": stored} if isinstance(stored, str) else stored or {}) | own


def _special_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    return {
        role: token if isinstance(token, str) else msgspec.convert(token, _Token).content
        for role, token in settings.items()
        if role.endswith("_token") and isinstance(token, str | dict)
    }
