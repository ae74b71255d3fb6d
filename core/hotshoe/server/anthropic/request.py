"""A Messages request as a chat."""

from collections.abc import Sequence
from reprlib import repr as brief
from typing import Annotated, Any, Literal

import msgspec

from hotshoe.errors import RequestError
from hotshoe.frontend import Frontend
from hotshoe.params import StructuredOutputs
from hotshoe.server.anthropic.conversation import Content, Message, chat_messages
from hotshoe.server.body import Body, typed
from hotshoe.server.fields import (
    CHAT_FIELDS,
    CommonFields,
    refuse_unimplemented,
    served_name,
)
from hotshoe.server.limits import check_tokenizable
from hotshoe.server.transcript import function_tool
from hotshoe.text.options import ChatOptions, NamedTool, ToolChoice

_TOOL_CHOICES: dict[str, ToolChoice] = {"auto": "auto", "any": "required", "none": "none"}


class _Tool(msgspec.Struct):
    type: str | None = None
    name: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: list[Any] | None = None
    strict: bool | None = None


class _ToolChoice(msgspec.Struct, frozen=True):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Thinking(msgspec.Struct, frozen=True):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    display: str | None = None


class _Format(msgspec.Struct, frozen=True):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class _OutputConfig(msgspec.Struct, frozen=True):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: _Format | None = None


class MessagesRequest(CommonFields, kw_only=True):
    messages: Annotated[list[Message], msgspec.Meta(min_length=1)]
    system: Content = ""
    stop_sequences: list[str] | None = None
    tools: list[_Tool] = msgspec.field(default_factory=list)
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _Thinking = _Thinking("disabled")
    output_config: _OutputConfig = _OutputConfig()
    output_format: _Format | None = None
    """The earlier spelling of `output_config.format`."""
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)

    def chat(self) -> tuple[list[dict[str, Any]], ChatOptions]:
        messages = chat_messages(self.system, self.messages)
        is_prefilled = False
        if messages and messages[-1]["role"] == "assistant" and not messages[-1]["tool_calls"]:
            is_prefilled = bool(messages[-1]["content"])
            if not is_prefilled:
                messages.pop()
        effort = self.output_config.effort or "medium"
        return messages, ChatOptions(
            tools=[_function(tool, f"tools[{index}]") for index, tool in enumerate(self.tools)],
            tool_choice=self._tool_choice(),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            template_kwargs=self.chat_template_kwargs,
            add_generation_prompt=not is_prefilled,
            continue_final_message=is_prefilled,
            reasoning_effort="none" if self.thinking.type == "disabled" else effort,
        )

    def structured_outputs(self) -> StructuredOutputs | None:
        wanted = self.output_config.format or self.output_format
        return None if wanted is None else StructuredOutputs(json=wanted.schema)

    def _tool_choice(self) -> ToolChoice:
        if self.tool_choice.type != "tool":
            return _TOOL_CHOICES[self.tool_choice.type]
        if self.tool_choice.name is None:
            raise RequestError("a tool_choice of type tool needs the tool's name", "tool_choice")
        return NamedTool(self.tool_choice.name)


def read_request(body: Body) -> MessagesRequest:
    request = typed(body, MessagesRequest)
    refuse_unimplemented(
        body,
        n=(1,),
        compaction=(),
        container=(),
        mcp_servers=([],),
        resumption=(),
        thread=(),
        **CHAT_FIELDS,
    )
    return request


def count_tokens(body: Body, frontend: Frontend, model_names: Sequence[str]) -> dict[str, int]:
    """/v1/messages/count_tokens"""
    request = read_request(body)
    served_name(request.model, model_names)
    check_tokenizable(body)
    return {"input_tokens": len(frontend.chat_token_ids(*request.chat()))}


def _function(tool: _Tool, where: str) -> dict[str, Any]:
    if tool.type not in (None, "custom"):
        raise RequestError(
            f"{where} has type {brief(tool.type)}, which only Anthropic's servers and models know: "
            "give it as a tool with a name and an input_schema, or leave it out",
            where,
        )
    if tool.name is None or tool.input_schema is None:
        raise RequestError(f"{where} needs a name and an input_schema", where)
    parameters = tool.input_schema
    if tool.input_examples:
        parameters = {**parameters, "examples": tool.input_examples}
    return function_tool(tool.name, tool.description, parameters, tool.strict)
