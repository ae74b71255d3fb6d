"""Decides how a chat's reply is constrained and read."""

import dataclasses
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgspec

from hotshoe.errors import RequestError
from hotshoe.params import SamplingParams, StructuredOutputs
from hotshoe.text.chat import ChatPrompt, ChatTemplate
from hotshoe.text.dialect import TAUGHT
from hotshoe.text.options import ChatOptions, NamedTool, ToolChoice
from hotshoe.text.reply import FIRST_STAND_IN, ReplyPlan
from hotshoe.text.reply_grammar import ReplyGrammar, arguments_schema, outline
from hotshoe.text.tokenizer import Tokenizer
from hotshoe.text.tools import Tool

MAX_CHECKING_SECONDS = 30


class ReplyPlanner:
    def __init__(
        self,
        template: ChatTemplate,
        tokenizer: Tokenizer,
        check: Callable[[SamplingParams], SamplingParams],
    ) -> None:
        """`check` refuses a grammar that cannot be enforced."""
        self._template = template
        self._tokenizer = tokenizer
        self._check = check

    def plan(
        self, prompt: ChatPrompt, options: ChatOptions, params: SamplingParams
    ) -> tuple[ReplyPlan | None, SamplingParams]:
        """No plan if the reply is only text. The params are checked, and hold any grammar."""
        if prompt.reasoning is None and not prompt.tools:
            return None, self._check(params)
        choice, has_answer = options.tool_choice, params.structured_outputs is not None
        plan = ReplyPlan(
            reasoning=prompt.reasoning,
            starts_in_reasoning=prompt.ends_in_reasoning,
            continues=options.continue_final_message,
        )
        needs_grammar, words_first = has_answer, False
        if prompt.tools:
            tools = prompt.tools
            if isinstance(choice, NamedTool):
                tools = {choice.name: tools[choice.name]}
            syntax = self._template.dialect.calls
            is_taught = syntax is TAUGHT
            promised = has_answer or choice != "auto" or any(t.strict for t in tools.values())
            needs_grammar = promised or is_taught
            plan = msgspec.structs.replace(
                plan,
                # The parser must find a call only where the grammar has checked one.
                calls=dataclasses.replace(syntax, other_openings=()) if promised else syntax,
                tools=tools,
                parallel=options.parallel_tool_calls and not isinstance(choice, NamedTool),
                bare_calls=not syntax.opening or (is_taught and not promised),
                calls_after_text=not has_answer,
            )
            # Shown its own call, a model that was not trained on results copies it without end.
            words_first = is_taught and prompt.follows_result and plan.reasoning is None
            if is_taught and choice == "auto" and has_answer and prompt.repeats_calls:
                choice = "none"  # A structured reply has no room for words.
        find = self._template.escaper.special_tokens_in
        special = sorted({t for text in _markers(plan.reasoning, plan.calls) for t in find(text)})
        if needs_grammar:
            grammar = ReplyGrammar(plan, self._tokenizer, special)
            params = self._constrained(params, grammar, plan, choice, words_first)
        else:
            params = self._check(params)
        if choice == "none":
            plan = msgspec.structs.replace(plan, calls=None)
        return self._with_stand_ins(plan, special if params.skip_special_tokens else []), params

    def _constrained(
        self,
        params: SamplingParams,
        grammar: ReplyGrammar,
        plan: ReplyPlan,
        choice: ToolChoice,
        words_first: bool,
    ) -> SamplingParams:
        answer, syntax = params.structured_outputs, plan.calls

        def checked(tools: list[Tool]) -> SamplingParams:
            if answer is not None and (syntax is None or choice == "none"):
                whole = grammar.only_answer(answer)
            else:
                assert syntax is not None
                if choice == "none":
                    whole = grammar.only_text(syntax)
                elif choice == "auto":
                    whole = grammar.calls_or(answer, syntax, tools, words_first=words_first)
                else:
                    whole = grammar.only_calls(syntax, tools)
            return self._check(msgspec.structs.replace(params, structured_outputs=whole))

        try:
            return checked(list(plan.tools.values()))
        except RequestError:
            self._check(params)  # The fault may not be a tool's.
        deadline = time.monotonic() + MAX_CHECKING_SECONDS
        return checked([self._enforceable(tool, deadline) for tool in plan.tools.values()])

    def _enforceable(self, tool: Tool, deadline: float) -> Tool:
        """Only a strict tool is promised its whole schema."""
        if time.monotonic() > deadline:
            raise RequestError(
                f"the tools' schemas took over {MAX_CHECKING_SECONDS} s to compile: simplify them",
                "tools",
            )
        try:
            alone = StructuredOutputs(json=arguments_schema(tool))
            self._check(SamplingParams(structured_outputs=alone))
        except RequestError as error:
            if tool.strict:
                raise RequestError(f"in the strict tool {tool.name}, {error}", "tools") from None
            return outline(tool)
        return tool

    def _with_stand_ins(self, plan: ReplyPlan, special: list[str]) -> ReplyPlan:
        if not special:
            return plan
        stand_ins = {token: chr(FIRST_STAND_IN + index) for index, token in enumerate(special)}
        return msgspec.structs.replace(
            plan,
            reasoning=_respelled(plan.reasoning, stand_ins),
            calls=_respelled(plan.calls, stand_ins),
            stand_ins={self._tokenizer.special_ids[t]: mark for t, mark in stand_ins.items()},
        )


def _markers(*values: object) -> Iterator[str]:
    """Every string in some formats."""
    for value in values:
        if isinstance(value, str):
            yield value
        elif isinstance(value, tuple):
            yield from _markers(*value)
        elif dataclasses.is_dataclass(value):
            yield from _markers(*vars(value).values())


def _respelled(value: Any, spellings: Mapping[str, str]) -> Any:
    if isinstance(value, str):
        for old in sorted(spellings, key=len, reverse=True):
            value = value.replace(old, spellings[old])
    elif isinstance(value, tuple):
        return tuple(_respelled(each, spellings) for each in value)
    elif dataclasses.is_dataclass(value):
        return type(value)(**{k: _respelled(v, spellings) for k, v in vars(value).items()})  # type: ignore[misc]
    return value
