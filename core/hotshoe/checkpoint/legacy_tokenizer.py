"""A tokenizer from the files that came before tokenizer.json."""

from collections.abc import Mapping
from typing import Any

import msgspec
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

from hotshoe.checkpoint.metadata import read_json, read_text
from hotshoe.checkpoint.sentencepiece import read_sentencepiece
from hotshoe.spec import CheckpointError, Source

_ADVICE = "write one with transformers' AutoTokenizer.from_pretrained(...).save_pretrained(folder)"
_GPT2_STYLE = ("gpt2", "opt", "GPT2Tokenizer", "GPT2TokenizerFast")
"""Models and tokenizer classes. Others have the same two files, but cut words differently."""
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def build_tokenizer(
    source: Source, model_type: object, settings: Mapping[str, Any], special: Mapping[str, str]
) -> tuple[str, dict[str, str]]:
    """Its definition, and the `special` tokens with the defaults of its kind."""
    kind = settings.get("tokenizer_class") or model_type
    if "tokenizer.model" in source.files:
        tokenizer = read_sentencepiece(*source.fetch("tokenizer.model"))
        defaults = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
        settings = {"add_bos_token": True, **settings}
    elif {"vocab.json", "merges.txt"} <= set(source.files) and kind in _GPT2_STYLE:
        tokenizer = _byte_level(source, bool(settings.get("add_prefix_space")))
        defaults = dict.fromkeys(("unk_token", "bos_token", "eos_token"), "<|endoftext|>")
    else:
        raise CheckpointError(f"{source.name} has no tokenizer.json: {_ADVICE}")
    known = {role: t for role, t in defaults.items() if tokenizer.token_to_id(t) is not None}
    special = {**known, **special}
    _add_tokens(tokenizer, source, settings, special)
    _add_markers(tokenizer, settings, special)
    return tokenizer.to_str(), special


def _byte_level(source: Source, adds_space: bool) -> Tokenizer:
    lines = read_text(source, "merges.txt").split("\n")
    pairs = (line.split() for line in lines if line.strip() and not line.startswith("#version"))
    merges = [(left, right) for left, right in pairs]
    tokenizer = Tokenizer(models.BPE(read_json(source, "vocab.json"), merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=adds_space)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _add_tokens(
    tokenizer: Tokenizer, source: Source, settings: Mapping[str, Any], special: Mapping[str, str]
) -> None:
    """The tokens that are matched whole."""
    added = {i: {"content": text} for text, i in read_json(source, "added_tokens.json").items()}
    decoder = settings.get("added_tokens_decoder", {})
    added |= msgspec.convert(decoder, dict[int, dict[str, Any]], str_keys=True)
    for token_id, token in sorted(added.items()):
        flags = {flag: token[flag] for flag in _FLAGS if flag in token}
        tokenizer.add_tokens([AddedToken(token["content"], **flags)])
        if tokenizer.token_to_id(token["content"]) != token_id:
            raise CheckpointError(
                f"{source.name} has no tokenizer.json, and the ids of its added tokens do not "
                f"follow on from its vocabulary: {_ADVICE}"
            )
    done = {t.content for t in tokenizer.get_added_tokens_decoder().values() if t.special}
    named = [*special.values(), *(settings.get("additional_special_tokens") or ())]
    texts = [token["content"] if isinstance(token, dict) else token for token in named]
    tokenizer.add_special_tokens([text for text in texts if text not in done])


def _add_markers(
    tokenizer: Tokenizer, settings: Mapping[str, Any], special: Mapping[str, str]
) -> None:
    """BOS before a text and EOS after it, where the settings ask for them."""
    before, after = (
        [role] if settings.get(f"add_{role}_token") and f"{role}_token" in special else []
        for role in ("bos", "eos")
    )
    texts = {role: special[f"{role}_token"] for role in before + after}
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[*before, "$A", *after],
        special_tokens=[
            {"id": role, "ids": [tokenizer.token_to_id(text)], "tokens": [text]}
            for role, text in texts.items()
        ],
    )
