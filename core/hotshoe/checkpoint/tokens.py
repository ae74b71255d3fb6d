"""What a checkpoint says about token ids and about sampling."""

import logging

import msgspec

from hotshoe.errors import CheckpointError, RequestError
from hotshoe.params import SamplingParams
from hotshoe.spec import Checkpoint

logger = logging.getLogger("hotshoe")

_SAMPLING_DEFAULTS: dict[str, type] = {"top_k": int} | dict.fromkeys(
    ("temperature", "top_p", "min_p", "repetition_penalty"), float
)
# What opens a turn in a chat format, and what ends one. Gemma 2 and the first Llama 3 name only the
# end of a text as their EOS, and quantized copies often leave generation_config.json behind.
_TURN_MARKERS = {
    "<start_of_turn>": "<end_of_turn>",
    "<|im_start|>": "<|im_end|>",
    "<|start_header_id|>": "<|eot_id|>",
    "<|assistant|>": "<|end|>",
}


class _AddedToken(msgspec.Struct):
    id: int
    content: str


class _Model(msgspec.Struct):
    vocab: dict[str, int] | list[tuple[str, float]]


class _Tokenizer(msgspec.Struct):
    model: _Model
    added_tokens: list[_AddedToken] = []


def read_vocabulary(checkpoint: Checkpoint) -> dict[str, int]:
    """Each token's id. Building the tokenizer for this would take ten times as long."""
    try:
        tokenizer = msgspec.json.decode(checkpoint.tokenizer.definition, type=_Tokenizer)
    except msgspec.DecodeError as error:
        raise CheckpointError(f"the model's tokenizer is damaged: {error}") from None
    vocab = tokenizer.model.vocab
    if isinstance(vocab, list):
        vocab = {token: token_id for token_id, (token, _) in enumerate(vocab)}
    return vocab | {added.content: added.id for added in tokenizer.added_tokens}


def eos_token_ids(checkpoint: Checkpoint, vocabulary: dict[str, int]) -> tuple[int, ...]:
    """Checkpoints name their end-of-turn ids in any of three places, or only use them in chats."""
    template = checkpoint.tokenizer.chat_template or ""
    found: list[object] = [
        vocabulary.get(end)
        for start, end in _TURN_MARKERS.items()
        if start in template and end in template
    ]
    for named in (
        checkpoint.generation_config.get("eos_token_id"),
        checkpoint.config.get("eos_token_id"),
        vocabulary.get(checkpoint.tokenizer.special_tokens.get("eos_token", "")),
    ):
        found += named if isinstance(named, list) else [named]
    return tuple(sorted({each for each in found if isinstance(each, int) and each >= 0}))


def sampling_defaults(checkpoint: Checkpoint) -> dict[str, int | float]:
    defaults: dict[str, int | float] = {}
    for name, kind in _SAMPLING_DEFAULTS.items():
        if (value := checkpoint.generation_config.get(name)) is None:
            continue
        try:
            defaults[name] = msgspec.convert(value, kind, strict=False)
            SamplingParams(**defaults)  # type: ignore[arg-type]
        except (msgspec.ValidationError, RequestError) as error:
            defaults.pop(name, None)
            logger.warning("The model's recommended %s is not used: %s", name, error)
    return defaults
