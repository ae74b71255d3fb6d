"""A folder's tokenizer, with its chat template and its special tokens."""

from collections.abc import Mapping
from typing import Any

import msgspec

from hotshoe.checkpoint.legacy_tokenizer import build_tokenizer
from hotshoe.checkpoint.metadata import read_json, read_text
from hotshoe.spec import CheckpointError, Source, TokenizerSpec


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
        template, special = _chat_template(source, settings), _special_tokens(settings)
    except msgspec.ValidationError as error:
        raise CheckpointError(
            f"the tokenizer settings of {source.name} are not valid ({error}): correct them"
        ) from None
    if "tokenizer.json" in source.files:
        return TokenizerSpec(read_text(source, "tokenizer.json"), template, special)
    try:
        definition, special = build_tokenizer(source, config.get("model_type"), settings, special)
    except CheckpointError:
        raise
    except Exception as error:  # `tokenizers` raises nothing narrower.
        raise CheckpointError(
            f"the tokenizer of {source.name} is damaged ({error}): download it again"
        ) from error
    return TokenizerSpec(definition, template, special)


def _chat_template(source: Source, settings: Mapping[str, Any]) -> str | None:
    if "chat_template.jinja" in source.files:
        return read_text(source, "chat_template.jinja")
    if settings.get("chat_template") is None:
        # Where the processor of a multimodal model keeps it.
        settings = read_json(source, "chat_template.json")
    stored = msgspec.convert(settings, _Chat).chat_template
    if isinstance(stored, list):
        stored = {each.name: each.template for each in stored}
    return stored.get("default") if isinstance(stored, dict) else stored


def _special_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    return {
        role: token if isinstance(token, str) else msgspec.convert(token, _Token).content
        for role, token in settings.items()
        if role.endswith("_token") and isinstance(token, str | dict)
    }
