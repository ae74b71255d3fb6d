"""What the protocols share in reading a request: the model's name, sampling, and refusals."""

import re
from collections.abc import Sequence
from reprlib import repr as brief
from typing import Annotated, Any

import msgspec

from hotshoe.errors import RequestError
from hotshoe.params import SamplingParams
from hotshoe.server.body import Body
from hotshoe.server.errors import UnknownModelError
from hotshoe.server.structured import CONSTRAINT_FIELDS

_LLAMA_CPP_NAMES = {"n_predict": "max_tokens", "repeat_penalty": "repetition_penalty"}

# Each protocol spells these in its own way.
_SAMPLING_FIELDS = set(SamplingParams.__struct_fields__) - {
    "logprobs",
    "prompt_logprobs",
    "structured_outputs",
}

# Fields that would change the reply and that no route implements, with the values that ask for
# nothing.
_NOT_IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "audio": (),
    "best_of": (1,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "modalities": (["text"],),
    "moderation": (),
    "prediction": (),
    "store": (False,),
    "suffix": ("",),
    "verbosity": ("medium",),
    "web_search_options": (),
    # vLLM's
    "chat_template": (),
    "documents": ([],),
    "length_penalty": (1,),
    "logprob_token_ids": (),
    "prompt_embeds": (),
    "repetition_detection": (),
    "structural_tag": (),
    "thinking_token_budget": (-1,),
    "truncation_side": ("left",),
    "use_beam_search": (False,),
    # llama.cpp's
    "dry_multiplier": (0,),
    "dynatemp_range": (0,),
    "mirostat": (0,),
    "n_probs": (0,),
    "top_n_sigma": (-1, 0),
    "typical_p": (1,),
    "xtc_probability": (0,),
}

# What Responses and Messages lack, or spell in another way. Their clients can send these as extras.
CHAT_FIELDS: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(CONSTRAINT_FIELDS, ()),
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
    "echo": (False,),
    "logprobs": (False,),
    "max_completion_tokens": (),
    "prompt_logprobs": (),
    "reasoning_effort": (),
    "return_token_ids": (False,),
    "truncate_prompt_tokens": (),
}


class StreamOptions(msgspec.Struct, frozen=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class CommonFields(msgspec.Struct, kw_only=True):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    cache_salt: Annotated[str, msgspec.Meta(max_length=1024)] | None = None


def refuse_unimplemented(body: Body, **in_this_protocol: tuple[Any, ...]) -> None:
    """Each keyword is a field that the caller refuses too, with the values that ask for nothing."""
    refuse_fields(body, _NOT_IMPLEMENTED | in_this_protocol)


def refuse_fields(body: Body, fields: dict[str, tuple[Any, ...]]) -> None:
    for name, harmless in fields.items():
        if name in body and body[name] not in harmless:
            raise RequestError(f"{name}={brief(body[name])} is not supported: leave it out", name)


def served_name(asked: str | None, model_names: Sequence[str]) -> str:
    if asked and asked not in model_names:
        raise UnknownModelError(
            f"the model {brief(asked)} is not served here: use {' or '.join(model_names)}", "model"
        )
    return asked or model_names[0]


def sampling_fields(body: Body) -> dict[str, Any]:
    """The `SamplingParams` fields that were sent. It is the judge of their values."""
    fields = {ours: body[theirs] for theirs, ours in _LLAMA_CPP_NAMES.items() if theirs in body}
    fields |= {name: body[name] for name in _SAMPLING_FIELDS.intersection(body)}
    if fields.get("max_tokens") == -1:  # To llama.cpp, it means no limit.
        fields["max_tokens"] = None
    if fields.get("seed") == -1:  # To vLLM and llama.cpp, it means a random one.
        del fields["seed"]
    if isinstance(biases := fields.get("logit_bias"), dict):
        fields["logit_bias"] = {
            int(key) if re.fullmatch(r"-?[0-9]{1,30}", key) else key: bias
            for key, bias in biases.items()
        }
    return fields
