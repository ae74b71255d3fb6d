"""/v1/chat/completions"""

from collections.abc import Sequence
from typing import Annotated, Any

import msgspec

from hotshoe.errors import RequestError
from hotshoe.frontend import Frontend
from hotshoe.outputs import prompt_logprobs
from hotshoe.params import MAX_LOGPROBS
from hotshoe.server.body import Body, typed
from hotshoe.server.exchange import Json
from hotshoe.server.fields import (
    CommonFields,
    refuse_unimplemented,
    sampling_fields,
    served_name,
)
from hotshoe.server.limits import check_fan_out, check_size
from hotshoe.server.openai.exchange import OpenAIExchange
from hotshoe.server.openai.logprobs import position
from hotshoe.server.structured import structured_outputs
from hotshoe.text.conversation import normalize
from hotshoe.text.keywords import ChatKeywords
from hotshoe.text.options import ChatOptions
from hotshoe.text.stream import Delta


def chat_options(body: Body) -> ChatOptions:
    return typed(body, ChatKeywords).options()


class ChatFields(CommonFields, kw_only=True):
    messages: list[Any]
    max_completion_tokens: Annotated[int, msgspec.Meta(ge=0)] | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, msgspec.Meta(ge=0, le=MAX_LOGPROBS)] = 0
    echo: bool = False
    include_reasoning: bool = True
    prompt_logprobs: int | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    truncate_prompt_tokens: int | None = None


class ChatExchange(OpenAIExchange):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: Body, frontend: Frontend, model_names: Sequence[str]) -> None:
        fields = typed(body, ChatFields)
        model = served_name(fields.model, model_names)
        refuse_unimplemented(body, add_special_tokens=(False,))
        if fields.top_logprobs and not fields.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        if fields.stream and fields.prompt_logprobs is not None:
            raise RequestError("prompt_logprobs needs stream to be false", "prompt_logprobs")
        sampling = {"max_tokens": None, **sampling_fields(body)}
        if fields.max_completion_tokens is not None:
            sampling["max_tokens"] = fields.max_completion_tokens
        params = frontend.sampling_params(
            **sampling,
            logprobs=fields.top_logprobs if fields.logprobs else None,
            prompt_logprobs=fields.prompt_logprobs,
            structured_outputs=structured_outputs(body),
        )
        check_fan_out(1, params, "n")
        self._job = frontend.chat_job(
            fields.messages,
            params,
            chat_options(body),
            truncate_prompt_tokens=fields.truncate_prompt_tokens,
        )
        check_size([self._job], "messages")
        super().__init__(fields, model, [self._job])
        self._fields = fields
        self._tokenizer = frontend.tokenizer
        self._echo = ""
        if fields.echo and fields.messages[-1]["role"] == "assistant":
            self._echo = normalize(fields.messages[-1:], developer_role="system")[0]["content"]
        self._begun: set[int] = set()

    def whole(self, choices: list[Delta]) -> Json:
        reply = super().whole(choices)
        if self._fields.return_token_ids:
            reply["prompt_token_ids"] = self._job.token_ids
        if (tables := prompt_logprobs(self._job, choices[0], self._tokenizer)) is not None:
            reply["prompt_logprobs"] = tables
        return reply

    def whole_choice(self, choice: Delta) -> Json:
        text = self._echo + choice.text
        message = {
            "role": "assistant",
            "content": text if text or not choice.tool_calls else None,
            "refusal": None,
            **self._reasoning(choice),
        }
        if choice.tool_calls:
            message["tool_calls"] = [call.as_openai() for call in choice.tool_calls]
        return self._choice(choice, "message", message) | self._tokens(choice) | _ending(choice)

    def events(self, delta: Delta) -> bytes:
        events = b""
        # The role has a chunk of its own, sent with the first token so that it cannot be taken
        # for one. OpenAI's stream helper counts a first chunk's logprobs twice.
        if delta.choice not in self._begun:
            opening = self._choice(delta, "delta", {"role": "assistant", "content": self._echo})
            events = self.chunk(opening)
            if self._fields.return_token_ids and not self._begun:
                ids = msgspec.json.encode(self._job.token_ids)
                events = b'data: {"prompt_token_ids":%b,%b' % (ids, events.removeprefix(b"data: {"))
            self._begun.add(delta.choice)
        news = self._reasoning(delta)
        if delta.text:
            news["content"] = delta.text
        if delta.tool_calls:
            news["tool_calls"] = [{"index": c.index, **c.as_openai()} for c in delta.tool_calls]
        if news or delta.scored or (self._fields.return_token_ids and delta.token_ids):
            choice = self._choice(delta, "delta", news or {"content": ""})
            events += self.chunk(choice | self._tokens(delta))
        if delta.finish_reason is not None:
            events += self.chunk(self._choice(delta, "delta", {}) | _ending(delta))
        return events

    @staticmethod
    def _choice(delta: Delta, key: str, message: Json) -> Json:
        return {"index": delta.choice, key: message, "logprobs": None, "finish_reason": None}

    def _reasoning(self, delta: Delta) -> Json:
        if not (delta.reasoning and self._fields.include_reasoning):
            return {}
        # Clients read one name or the other.
        return {"reasoning": delta.reasoning, "reasoning_content": delta.reasoning}

    def _tokens(self, delta: Delta) -> Json:
        fields: Json = {}
        if delta.scored is not None:
            as_ids = self._fields.return_tokens_as_token_ids
            fields["logprobs"] = {
                "content": [
                    position(each, self._tokenizer, as_ids=as_ids) for each in delta.scored
                ],
                "refusal": None,
            }
        if self._fields.return_token_ids:
            fields["token_ids"] = delta.token_ids
        return fields


def _ending(delta: Delta) -> Json:
    return {"finish_reason": delta.finish_reason, "stop_reason": delta.stop_reason}
