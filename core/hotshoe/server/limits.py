"""Limits on a request as a whole. A small body can ask for much, as each choice is a copy."""

from collections.abc import Sequence
from contextlib import suppress

import msgspec

from hotshoe.errors import RequestError
from hotshoe.frontend import Job
from hotshoe.params import SamplingParams
from hotshoe.server.body import Body
from hotshoe.text.escaping import MAX_NESTING

MAX_SEQUENCES = 4096
MAX_BIASES = 2**20
MAX_LISTED_TOKENS = 2**24
MAX_GRAMMAR_BYTES = 2**23
MAX_PROMPT_TOKENS = 2**24
MAX_PROMPT_LOGPROBS = 2**22
MAX_TOKENIZED_BYTES = 2**22


def check_fan_out(num_prompts: int, params: SamplingParams, param: str) -> None:
    """What can be known before any prompt is tokenized."""
    num_sequences = num_prompts * params.n
    _check(num_sequences, MAX_SEQUENCES, "sequences", param)
    _check(num_sequences * len(params.logit_bias or ()), MAX_BIASES, "logit biases", "logit_bias")
    num_allowed = num_sequences * len(params.allowed_token_ids or ())
    _check(num_allowed, MAX_LISTED_TOKENS, "allowed token ids", "allowed_token_ids")
    num_banned = num_sequences * sum(map(len, params.bad_words or ()))
    _check(num_banned, MAX_BIASES, "characters of bad words", "bad_words")
    if num_prompts > 1:
        with suppress(RecursionError):  # The schema's own check names that limit.
            size = num_prompts * len(msgspec.json.encode(params.structured_outputs))
            _check(size, MAX_GRAMMAR_BYTES, "bytes of schema or grammar", "structured_outputs")


def check_size(jobs: Sequence[Job], param: str) -> None:
    """`jobs` have the same parameters."""
    params = jobs[0].params
    num_tokens = params.n * sum(len(job.token_ids) for job in jobs)
    _check(num_tokens, MAX_PROMPT_TOKENS, "prompt tokens", param)
    if params.prompt_logprobs is not None:
        num_logprobs = num_tokens * (1 + params.prompt_logprobs)
        _check(num_logprobs, MAX_PROMPT_LOGPROBS, "prompt logprobs", "logprobs")


def check_tokenizable(body: Body) -> None:
    """For a text that need not fit the context. Tokenizing takes a hundred times its size."""
    try:
        size = len(msgspec.json.encode(body))
    except RecursionError:
        raise RequestError(f"the body nests deeper than the limit of {MAX_NESTING}") from None
    if size > MAX_TOKENIZED_BYTES:
        raise RequestError(
            f"the body has {size} bytes, which is over the limit of {MAX_TOKENIZED_BYTES} for "
            "tokenizing: split it into several"
        )


def _check(count: int, limit: int, what: str, param: str) -> None:
    if count > limit:
        raise RequestError(
            f"over all its prompts and choices, this request has {count} {what}, which is over "
            f"the limit of {limit}: lower n, or split it into several",
            param,
        )
