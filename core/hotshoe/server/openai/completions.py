"""/v1/completions"""

from collections.abc import Sequence
from typing import Any

from hotshoe.errors import RequestError
from hotshoe.frontend import Frontend, Job
from hotshoe.messages import TokenLogprobs
from hotshoe.outputs import prompt_logprobs
from hotshoe.params import SamplingParams
from hotshoe.server.body import Body, typed
from hotshoe.server.exchange import Json
from hotshoe.server.fields import (
    CommonFields,
    refuse_unimplemented,
    sampling_fields,
    served_name,
)
from hotshoe.server.limits import check_fan_out, check_size
from hotshoe.server.openai.exchange import OpenAIExchange, finite
from hotshoe.server.openai.logprobs import labeller
from hotshoe.server.structured import structured_outputs
from hotshoe.text.detokenizer import decode_with_offsets
from hotshoe.text.stream import Delta

_Position = tuple[int, TokenLogprobs | None, int]
"""A token's id, its logprobs, and its offset in the text."""

# Fields that act through the chat template, with the values that ask for nothing.
_CHAT_ONLY: dict[str, tuple[Any, ...]] = {
    "chat_template_kwargs": ({},),
    "continue_final_message": (False,),
    "reasoning_effort": ("none",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "top_logprobs": (0,),
}


class CompletionFields(CommonFields, kw_only=True):
    prompt: str | list[Any]
    echo: bool = False
    logprobs: int | bool = False
    max_completion_tokens: int | None = None
    add_special_tokens: bool = True
    truncate_prompt_tokens: int | None = None
    prompt_logprobs: int | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False


class CompletionExchange(OpenAIExchange):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, body: Body, frontend: Frontend, model_names: Sequence[str]) -> None:
        fields = typed(body, CompletionFields)
        model = served_name(fields.model, model_names)
        refuse_unimplemented(body, **_CHAT_ONLY)
        params = _params(body, fields, frontend)
        prompts = _prompts(fields.prompt)
        check_fan_out(len(prompts), params, "prompt")
        jobs = [_job(prompt, params, fields, frontend) for prompt in prompts]
        check_size(jobs, "prompt")
        super().__init__(fields, model, jobs)
        self._fields = fields
        self._tokenizer = frontend.tokenizer
        self._n = params.n
        self._label = labeller(frontend.tokenizer, as_ids=fields.return_tokens_as_token_ids)
        self._echoes = [self._echo(job) for job in jobs] if fields.echo else None
        self._begun: set[int] = set()

    def events(self, delta: Delta) -> bytes:
        choice = self.whole_choice(delta)
        news = ("text", "logprobs", "finish_reason", "token_ids", "prompt_logprobs")
        return self.chunk(choice) if any(map(choice.get, news)) else b""

    def whole_choice(self, choice: Delta) -> Json:
        index = choice.prompt_index * self._n + choice.choice
        is_first = index not in self._begun
        self._begun.add(index)
        job = self.generation.jobs[choice.prompt_index]
        echo, offsets = self._echoes[choice.prompt_index] if self._echoes else ("", [])
        logprobs = None
        if choice.scored is not None:
            positions: list[_Position] = []
            if is_first and self._echoes:
                scores = [None, *(choice.prompt_logprobs or ())]
                positions += zip(job.token_ids, scores, offsets, strict=True)
            positions += [(t.token_id, t.logprobs, len(echo) + t.offset) for t in choice.scored]
            logprobs = self._logprobs(positions)
        reply: Json = {
            "index": index,
            "text": echo + choice.text if is_first else choice.text,
            "logprobs": logprobs,
            "finish_reason": choice.finish_reason,
        }
        if choice.finish_reason is not None:
            reply["stop_reason"] = choice.stop_reason
        if self._fields.return_token_ids:
            reply["token_ids"] = choice.token_ids
            reply["prompt_token_ids"] = job.token_ids if is_first else None
        if is_first and self._fields.prompt_logprobs is not None:
            reply["prompt_logprobs"] = prompt_logprobs(job, choice, self._tokenizer)
        return reply

    def _echo(self, job: Job) -> tuple[str, list[int]]:
        if job.text is None:
            return decode_with_offsets(self._tokenizer, job.token_ids)
        if job.params.logprobs is None:
            return job.text, []
        return job.text, self._tokenizer.offsets(job.text, len(job.token_ids))

    def _logprobs(self, positions: list[_Position]) -> Json:
        return {
            "tokens": [self._label(token_id) for token_id, _, _ in positions],
            "token_logprobs": [scores and finite(scores.logprob) for _, scores, _ in positions],
            "top_logprobs": [scores and self._top(i, scores) for i, scores, _ in positions],
            "text_offset": [offset for _, _, offset in positions],
        }

    def _top(self, token_id: int, scores: TokenLogprobs) -> dict[str, float]:
        """The likeliest tokens and the actual one. Of two with one text, the likelier is kept."""
        top: dict[str, float] = {}
        for candidate, logprob in zip(
            [*scores.top_token_ids, token_id], [*scores.top_logprobs, scores.logprob], strict=True
        ):
            top.setdefault(self._label(candidate), finite(logprob))
        return top


def _params(body: Body, fields: CompletionFields, frontend: Frontend) -> SamplingParams:
    sampling = sampling_fields(body)
    if fields.max_completion_tokens is not None:
        sampling["max_tokens"] = fields.max_completion_tokens
    logprobs: int | None = fields.logprobs
    if isinstance(logprobs, bool):  # As chat spells it.
        logprobs = 0 if logprobs else None
    of_prompt = fields.prompt_logprobs
    if of_prompt is None and fields.echo:
        of_prompt = logprobs
    return frontend.sampling_params(
        **sampling,
        logprobs=logprobs,
        prompt_logprobs=of_prompt,
        structured_outputs=structured_outputs(body),
    )


def _prompts(given: str | list[Any]) -> Sequence[str | list[Any]]:
    if isinstance(given, str) or not given or not isinstance(given[0], str | list):
        return [given]
    if not all(isinstance(prompt, str | list) for prompt in given):
        raise RequestError(
            "prompt must be a string, a list of token ids, or a list of either", "prompt"
        )
    return given


def _job(
    prompt: str | list[Any], params: SamplingParams, fields: CompletionFields, frontend: Frontend
) -> Job:
    keep = fields.truncate_prompt_tokens
    if not isinstance(prompt, str):
        return frontend.token_job(prompt, params, truncate_prompt_tokens=keep)
    return frontend.text_job(
        prompt, params, add_special_tokens=fields.add_special_tokens, truncate_prompt_tokens=keep
    )
