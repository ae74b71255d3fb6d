"""A Responses request as a chat."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec

from hotshoe.errors import RequestError
from hotshoe.frontend import Frontend
from hotshoe.params import MAX_LOGPROBS, StructuredOutputs
from hotshoe.server.body import Body, typed
from hotshoe.server.fields import (
    CHAT_FIELDS,
    CommonFields,
    refuse_unimplemented,
    served_name,
)
from hotshoe.server.limits import check_tokenizable
from hotshoe.server.openai.responses.items import chat_messages
from hotshoe.server.openai.responses.tools import Choice, Tool, Toolbox
from hotshoe.text.options import ChatOptions

_STORED = ("previous_response_id", "conversation", "prompt")


class _Format(msgspec.Struct, frozen=True, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class _Text(msgspec.Struct, frozen=True):
    format: _Format | None = None


class _Reasoning(msgspec.Struct, frozen=True):
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None


class ResponsesRequest(CommonFields, kw_only=True):
    input: str | list[Any]
    instructions: str | None = None
    max_output_tokens: Annotated[int, msgspec.Meta(ge=0)] | None = None
    tools: list[Tool] = msgspec.field(default_factory=list)
    tool_choice: str | Choice = "auto"
    parallel_tool_calls: bool = True
    text: _Text = _Text()
    reasoning: _Reasoning = _Reasoning()
    include: list[str] = msgspec.field(default_factory=list)
    top_logprobs: Annotated[int, msgspec.Meta(ge=0, le=MAX_LOGPROBS)] = 0
    metadata: dict[str, str] = msgspec.field(default_factory=dict)
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)

    @property
    def format(self) -> _Format:
        return self.text.format or _Format("text")

    @property
    def logprobs(self) -> int | None:
        is_asked = self.top_logprobs or "message.output_text.logprobs" in self.include
        return self.top_logprobs if is_asked else None

    def chat(self, toolbox: Toolbox) -> tuple[list[dict[str, Any]], ChatOptions]:
        return chat_messages(self.instructions, self.input), ChatOptions(
            tools=toolbox.functions,
            tool_choice=toolbox.choice,
            parallel_tool_calls=self.parallel_tool_calls,
            template_kwargs=self.chat_template_kwargs,
            reasoning_effort=self.reasoning.effort,
        )

    def structured_outputs(self) -> StructuredOutputs | None:
        if self.format.type == "text":
            return None
        if self.format.type == "json_object":
            return StructuredOutputs(json_object=True)
        if self.format.schema is None or self.format.name is None:
            raise RequestError("text.format needs a name and a schema, beside its type", "text")
        return StructuredOutputs(json=self.format.schema)


def read_request(body: Body) -> ResponsesRequest:
    for name in _STORED:
        if name in body:
            raise RequestError(
                f"{name} is not supported, as this server stores nothing: send the whole "
                "conversation in input",
                name,
            )
    if "response_format" in body:
        raise RequestError("on this route, response_format is text.format", "response_format")
    # The reply says that it was not stored.
    refuse_unimplemented(
        body,
        n=(1,),
        background=(False,),
        context_management=([],),
        store=(True, False),
        **CHAT_FIELDS,
    )
    return typed(body, ResponsesRequest)


def count_input_tokens(
    body: Body, frontend: Frontend, model_names: Sequence[str]
) -> dict[str, Any]:
    """/v1/responses/input_tokens"""
    request = read_request(body)
    served_name(request.model, model_names)
    check_tokenizable(body)
    chat = request.chat(Toolbox(request.tools, request.tool_choice))
    return {"object": "response.input_tokens", "input_tokens": len(frontend.chat_token_ids(*chat))}
