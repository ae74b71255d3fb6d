"""A file's vocabulary as a definition for the `tokenizers` package."""

import logging
from typing import Any

import msgspec

from hotshoe.spec import CheckpointError, TokenizerSpec, sentencepiece_bpe
from hotshoe_gguf.metadata import Metadata, damaged
from hotshoe_gguf.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer
from hotshoe_gguf.vocabulary import TokenType, Vocabulary
from hotshoe_gguf.wordpiece import wordpiece

logger = logging.getLogger("hotshoe")

Json = dict[str, Any]

_TEMPLATE_VARIABLES = {
    "bos_token": "bos",
    "eos_token": "eos",
    "unk_token": "unknown",
    "pad_token": "padding",
}


def build_tokenizer(metadata: Metadata, vocabulary: Vocabulary) -> TokenizerSpec:
    match vocabulary.model:
        case "gpt2":
            pre_tokenizer = _find_pre_tokenizer(metadata)
            parts = _byte_level(metadata, vocabulary, pre_tokenizer)
            adds_bos = pre_tokenizer.adds_bos
        case "llama":
            parts, adds_bos = _sentencepiece(metadata, vocabulary), True
        case "bert":
            parts, adds_bos = wordpiece(metadata, vocabulary), False
        case other:
            raise CheckpointError(
                f"{metadata.path} has a tokenizer of kind {other!r:.80}, and hotshoe-gguf reads "
                "'gpt2', 'llama' and 'bert': use the model's safetensors"
            )
    definition = {
        "version": "1.0",
        "added_tokens": _added_tokens(metadata, vocabulary),
        **parts,
    }
    if "post_processor" not in parts:
        definition["post_processor"] = _framing(metadata, vocabulary, adds_bos)
    variables = {name: vocabulary.role_token(role) for name, role in _TEMPLATE_VARIABLES.items()}
    return TokenizerSpec(
        msgspec.json.encode(definition).decode(),
        metadata.get("tokenizer.chat_template", str, None),
        {name: token for name, token in variables.items() if token},
        metadata.get("tokenizer.chat_template.tool_use", str, None),
    )


def _find_pre_tokenizer(metadata: Metadata) -> PreTokenizer:
    name = metadata.get("tokenizer.ggml.pre", str, "")
    if not name:
        logger.warning(
            "%s names no pre-tokenizer, so text may be split unlike the model's training text: "
            "convert the model again",
            metadata.path,
        )
    elif name not in PRE_TOKENIZERS:
        raise CheckpointError(
            f"{metadata.path} has the unknown pre-tokenizer {name!r:.80}: use the model's "
            f"safetensors. The known ones are {', '.join(sorted(PRE_TOKENIZERS))}"
        )
    return PRE_TOKENIZERS[name or "default"]


def _byte_level(metadata: Metadata, vocabulary: Vocabulary, pre_tokenizer: PreTokenizer) -> Json:
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in pre_tokenizer.patterns
    ]
    to_bytes = {"type": "ByteLevel"} | dict.fromkeys(
        ("add_prefix_space", "trim_offsets", "use_regex"), False
    )
    composes = metadata.get("tokenizer.ggml.normalizer.nfc", bool, False)
    return {
        "normalizer": {"type": "NFC"} if composes else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, to_bytes]},
        "decoder": to_bytes,
        "model": {
            "type": "BPE",
            "ignore_merges": pre_tokenizer.ignore_merges,
            "vocab": vocabulary.ids,
            "merges": metadata.require("tokenizer.ggml.merges", list[str]),
        },
    }


def _sentencepiece(metadata: Metadata, vocabulary: Vocabulary) -> Json:
    ids, types, scores = (
        vocabulary.ids,
        vocabulary.types,
        vocabulary.per_token("scores", float, 0.0),
    )
    ordinary = {token: scores[i] for token, i in ids.items() if types[i] == TokenType.NORMAL}
    adds_space = metadata.get("tokenizer.ggml.add_space_prefix", bool, True)
    return sentencepiece_bpe(ids, ordinary, vocabulary.role_token("unknown"), adds_space)


def _added_tokens(metadata: Metadata, vocabulary: Vocabulary) -> list[Json]:
    """The tokens that are matched whole, before the text is cut into words."""
    whole = {TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED}
    # Phi-3's markers swallow the spaces after them, and only its name says so.
    model_name = metadata.get("general.name", str, "").lower()
    strips = "phi-3" in model_name or "phi3" in model_name
    return [
        {
            "id": token_id,
            "content": token,
            "special": vocabulary.types[token_id] != TokenType.USER_DEFINED,
            "rstrip": strips and token not in ("<unk>", "<s>", "<|endoftext|>"),
            "lstrip": False,
            "single_word": False,
            "normalized": False,
        }
        for token, token_id in vocabulary.ids.items()
        if vocabulary.types[token_id] in whole
    ]


def _framing(metadata: Metadata, vocabulary: Vocabulary, adds_bos: bool) -> Json:
    """Puts BOS before a text and EOS after it, where the file asks for them."""
    tokens: Json = {}

    def marker(role: str, by_default: bool) -> list[Json]:
        if not metadata.get(f"tokenizer.ggml.add_{role}_token", bool, by_default):
            return []
        token_id = vocabulary.role_id(role)
        if token_id is None:
            raise damaged(metadata.path, f"it adds a {role} token to each text, but names none")
        tokens[role] = {"id": role, "ids": [token_id], "tokens": [vocabulary.tokens[token_id]]}
        return [{"SpecialToken": {"id": role, "type_id": 0}}]

    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    single = [*marker("bos", adds_bos), first, *marker("eos", False)]
    return {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [*single, second],
        "special_tokens": tokens,
    }
