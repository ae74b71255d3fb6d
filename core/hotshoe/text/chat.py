"""A conversation as the prompt that the model was trained on."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from reprlib import repr as brief
from typing import Any

import msgspec

from hotshoe.errors import RequestError
from hotshoe.spec import OutputFormats, ReasoningFormat, TokenizerSpec
from hotshoe.text.conversation import KEYWORDS, normalize, repeats_calls
from hotshoe.text.dialect import Dialect, Json
from hotshoe.text.escaping import Escaper, secret_mark
from hotshoe.text.options import EFFORTS, PLAIN_CHAT, ChatOptions
from hotshoe.text.sandbox import SandboxedTemplate
from hotshoe.text.tokenizer import Tokenizer
from hotshoe.text.tools import Tool, checked_tools, without_nulls

_RESERVED = (
    "messages",
    "tools",
    "add_generation_prompt",
    "continue_final_message",
    "chat_template",
    "tokenize",
)
# What templates call the variable that turns reasoning on and off.
_THINKING_SWITCHES = ("enable_thinking", "thinking")


class ChatPrompt(msgspec.Struct, frozen=True):
    masked: str
    """The template's `escaper` turns it into text or ids."""
    tools: Mapping[str, Tool]
    reasoning: ReasoningFormat | None
    """None if the reply cannot start with reasoning."""
    ends_in_reasoning: bool
    follows_result: bool
    """The last message is a tool's."""
    repeats_calls: bool
    """Since the user last spoke, the assistant's last two turns made the same calls."""


class ChatTemplate:
    def __init__(self, spec: TokenizerSpec, tokenizer: Tokenizer, formats: OutputFormats) -> None:
        if not spec.chat_template:
            raise RequestError(
                "this model has no chat template: send it a plain prompt (/v1/completions, "
                "LLM.generate or `hotshoe generate`), give it one with --chat-template, "
                "or use an instruction-tuned model",
                "messages",
            )
        source = spec.chat_template
        self._variables = {**spec.special_tokens, "add_generation_prompt": True, "documents": None}
        knows_developer = re.search(r"""['"]developer['"]""", source)
        self._developer_role = "developer" if knows_developer else "system"
        self._end_mark = secret_mark()
        self.escaper = Escaper(tokenizer)
        with self._failures_explained():
            self._template = SandboxedTemplate(source)
        self.dialect = Dialect(source, self._run, formats)

    def render(self, messages: object, options: ChatOptions = PLAIN_CHAT) -> ChatPrompt:
        tools, variables = checked_tools(options), self._checked_variables(options)
        conversation = normalize(messages, developer_role=self._developer_role)
        definitions = [{**t, "function": without_nulls(t["function"])} for t in options.tools]
        continues = options.continue_final_message
        if continues and "tool_calls" in conversation[-1]:
            raise RequestError(
                "a message that holds tool calls cannot be continued", "continue_final_message"
            )
        opens_turn = {"add_generation_prompt": options.add_generation_prompt and not continues}

        def rendering(turns: list[Json], listed: list[Json], values: list[Any]) -> str:
            run = self._run_to_continue if continues else self._run
            named = dict(zip(variables, values, strict=True))
            return run(*self.dialect.adapt(turns, listed), named | opens_turn)

        given = [conversation, definitions, list(variables.values())]
        masked = self.escaper.mask(given, self._keywords)
        rendered = rendering(*masked)
        blunted = self.escaper.blunted(masked, self._template.literals)
        written = self.escaper.special_tokens_in
        if blunted != masked and written(rendering(*blunted)) != written(rendered):
            raise RequestError(
                "the model's chat template would turn the text of a message into a special "
                "token: reword the message",
                "messages",
            )
        return self._prompt(rendered, masked[0], tools, options)

    def _prompt(
        self, rendered: str, messages: list[Json], tools: Mapping[str, Tool], options: ChatOptions
    ) -> ChatPrompt:
        last = messages[-1]
        begun = last["content"] if options.continue_final_message else ""
        syntax, is_open = self.dialect.reasoning, False
        if syntax is not None and begun:
            is_open = begun.rfind(syntax.opening) > begun.rfind(syntax.closing)
            syntax = syntax if is_open else None
        elif syntax is not None:
            is_open = rendered.rstrip().endswith(syntax.opening)
            if is_open and options.reasoning_effort == "none":  # This template has no switch.
                rendered, is_open = f"{rendered}\n{syntax.closing}\n\n", False
            syntax = None if rendered.rstrip().endswith(syntax.closing) else syntax
        return ChatPrompt(
            rendered, tools, syntax, is_open, last["role"] == "tool", repeats_calls(messages)
        )

    def _checked_variables(self, options: ChatOptions) -> dict[str, Any]:
        given, effort = options.template_kwargs, options.reasoning_effort
        if not isinstance(given, Mapping):
            raise RequestError("chat_template_kwargs must be an object", "chat_template_kwargs")
        for name in given:
            if (
                not isinstance(name, str)
                or name in _RESERVED
                or name in self._template.globals
                or name.endswith("_token")
            ):
                raise RequestError(
                    f"chat_template_kwargs cannot set {brief(name)}, which is reserved",
                    "chat_template_kwargs",
                )
        if effort is None:
            return dict(given)
        if effort not in EFFORTS:
            raise RequestError(
                f"reasoning_effort must be one of {', '.join(EFFORTS)}, not {brief(effort)}",
                "reasoning_effort",
            )
        switches = dict.fromkeys(_THINKING_SWITCHES, effort != "none")
        return {"reasoning_effort": effort, **switches, **given}

    def _run(
        self, messages: list[Json], tools: list[Json] | None, variables: Json | None = None
    ) -> str:
        with self._failures_explained():
            return self._template.render(
                {**self._variables, **(variables or {}), "messages": messages, "tools": tools}
            )

    def _run_to_continue(
        self, messages: list[Json], tools: list[Json] | None, variables: Json
    ) -> str:
        """Cut off whatever the template writes after the last message's text."""
        last = {**messages[-1], "content": f"{messages[-1]['content']}{self._end_mark} "}
        rendered = self._run([*messages[:-1], last], tools, variables)
        kept, mark, rest = rendered.partition(self._end_mark)
        if not mark:
            raise RequestError(
                "the last message cannot be continued, as the model's chat template leaves it out",
                "continue_final_message",
            )
        return kept if rest.startswith(" ") else kept.rstrip()  # The template trims messages.

    @cached_property
    def _keywords(self) -> frozenset[str]:
        return KEYWORDS | self._template.literals | self._template.attributes

    @contextmanager
    def _failures_explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # A template is a program, and can raise anything.
            reason = self.escaper.unmask(str(error)) or type(error).__name__
            raise RequestError(f"the model's chat template failed: {reason}", "messages") from error
