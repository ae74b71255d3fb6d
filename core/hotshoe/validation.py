"""The one check between a caller and the engine, whose kernels trust every id they are given."""

from collections.abc import Iterable
from numbers import Integral
from reprlib import repr as brief
from typing import Any

import msgspec

from hotshoe.errors import RequestError
from hotshoe.messages import ModelInfo
from hotshoe.params import SamplingParams

QUICK_TO_TOKENIZE = 100_000
"""Characters. A shorter text is always tokenized whole, so that a refusal gives its exact size."""
_TASKS = {
    "generate": ("loaded to generate", "/v1/chat/completions", "chat"),
    "embed": ("an embedding model", "/v1/embeddings", "embed"),
    "score": ("a cross-encoder", "/v1/rerank", "score"),
}


def checked_token_ids(values: Iterable[Any], info: ModelInfo, param: str) -> list[int]:
    token_ids = []
    for value in values:
        # The exact type comes first, because asking an ABC takes ten times as long.
        whole = type(value) is int or (type(value) is not bool and isinstance(value, Integral))
        if not (whole and 0 <= value < info.vocab_size):
            raise RequestError(
                f"{param} holds {brief(value)}, which is not a token id: "
                f"this model's ids run from 0 to {info.vocab_size - 1}",
                param,
            )
        token_ids.append(int(value))
    return token_ids


def wrong_task(info: ModelInfo, wanted: str) -> RequestError:
    task = info.pooling.task if info.pooling else "generate"
    kind, route, method = _TASKS[task]
    advice = f"use {route} or LLM.{method}"
    if (task, wanted) == ("generate", "embed"):
        advice += ", or load it with --runner pooling"
    return RequestError(f"this model is {kind}, and cannot {wanted}: {advice}", "model")


def prompt_too_long(size: int | str, info: ModelInfo, param: str) -> RequestError:
    return RequestError(
        f"the prompt has {size} tokens, and the model's maximum context length is "
        f"{info.max_model_len} tokens, reply included: shorten the prompt",
        param,
    )


def check_prompt_length(length: int, params: SamplingParams, info: ModelInfo, param: str) -> None:
    room = info.max_model_len - length
    if length == 0:
        raise RequestError("the prompt has no tokens: give it some text", param)
    if room < (0 if params.max_tokens == 0 else 1):
        raise prompt_too_long(length, info, param)
    if room < params.min_tokens:
        raise RequestError(
            f"min_tokens is {brief(params.min_tokens)}, but a prompt of {length} tokens leaves "
            f"{room} of the context's {info.max_model_len}: lower it, or shorten the prompt",
            "min_tokens",
        )


def checked_params(params: SamplingParams, info: ModelInfo) -> SamplingParams:
    """A private copy of `params`, each of whose numbers fits a machine word."""
    if info.pooling:
        raise wrong_task(info, "generate")
    if not isinstance(params, SamplingParams):
        raise RequestError(f"expected SamplingParams, not {brief(params)}", "sampling_params")
    params.validate()  # Its fields may have been assigned to since it was built.
    biases = params.logit_bias or {}
    biased_ids = checked_token_ids(biases, info, "logit_bias")
    stop_ids = checked_token_ids(params.stop_token_ids or (), info, "stop_token_ids")
    allowed_ids = checked_token_ids(params.allowed_token_ids or (), info, "allowed_token_ids")
    if allowed_ids and params.structured_outputs:
        raise RequestError(
            "allowed_token_ids could leave a structured reply with no way to go on: send only one",
            "allowed_token_ids",
        )
    bad_words = [
        word if isinstance(word, str) else checked_token_ids(word, info, "bad_words")
        for word in params.bad_words or ()
    ]
    context = info.max_model_len
    return msgspec.structs.replace(
        params,
        logit_bias=dict(zip(biased_ids, biases.values(), strict=True)) or None,
        allowed_token_ids=allowed_ids or None,
        bad_words=bad_words or None,
        stop_token_ids=stop_ids or None,
        stop=params.stop_strings or None,
        top_k=1 if params.top_p == 0 else min(params.top_k, info.vocab_size),
        top_p=params.top_p or 1.0,
        repeat_last_n=min(params.repeat_last_n, context),
        max_tokens=params.max_tokens and min(params.max_tokens, max(context, params.min_tokens)),
    )
