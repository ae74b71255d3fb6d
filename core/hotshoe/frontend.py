"""Prompts and conversations to validated work, for `LLM` and for every HTTP protocol."""

import dataclasses
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING, Any, TypeAlias

import msgspec

from hotshoe.errors import ConfigError, RequestError
from hotshoe.messages import Image, ModelInfo, PoolingRequest
from hotshoe.params import PoolingParams, SamplingParams, check_number
from hotshoe.parsers import FORMATS
from hotshoe.pooling import EmbeddingInputs, PairInputs
from hotshoe.spec import OutputFormats
from hotshoe.text.chat import ChatPrompt, ChatTemplate
from hotshoe.text.dialect import TAUGHT
from hotshoe.text.grammar import GrammarChecker
from hotshoe.text.options import PLAIN_CHAT, ChatOptions
from hotshoe.text.planner import ReplyPlanner
from hotshoe.text.reply import ReplyPlan
from hotshoe.text.tokenizer import Tokenizer
from hotshoe.validation import (
    QUICK_TO_TOKENIZE,
    check_prompt_length,
    checked_params,
    checked_token_ids,
    prompt_too_long,
)

if TYPE_CHECKING:
    from hotshoe.images.parts import Part
    from hotshoe.images.prompts import ImagePrompts

_NO_OUTPUT = SamplingParams(max_tokens=0)
_Rendering: TypeAlias = "tuple[ChatTemplate, ChatPrompt, list[Part]]"


class Job(msgspec.Struct, frozen=True):
    """One prompt, fit for the engine."""

    text: str | None
    """None if the prompt was given as ids, or truncated."""
    token_ids: list[int]
    params: SamplingParams
    reply: ReplyPlan | None = None
    """None if the reply is only text."""
    pooling: PoolingRequest | None = None
    images: tuple[Image, ...] = ()


class Frontend:
    """Safe to call from several threads.

    `truncate_prompt_tokens` keeps that many of a prompt's last tokens. With -1, it keeps as many
    as leave room for `max_tokens`.
    """

    def __init__(
        self,
        info: ModelInfo,
        chat_template: str | None = None,
        formats: OutputFormats | None = None,
    ) -> None:
        """`chat_template` is the source of a template to use in place of the model's own."""
        self.info = info
        self.tokenizer = Tokenizer(info.tokenizer.definition)
        self._grammars = GrammarChecker(info, self.tokenizer)
        self._formats = formats or OutputFormats.of(FORMATS.values())
        self._images: ImagePrompts | None = None
        if info.images:
            # Only now, so that other models start without Pillow.
            from hotshoe.images import prompts

            self._images = prompts.ImagePrompts(info.images, self.tokenizer, info.max_model_len)
        self._spec = info.tokenizer
        if chat_template is not None:
            self._spec = dataclasses.replace(
                info.tokenizer, chat_template=chat_template, tool_use_template=None
            )
            try:
                self._chat = ChatTemplate(self._spec, self.tokenizer, self._formats)
            except RequestError as error:
                reason = error.__cause__ or "it is empty"
                raise ConfigError(
                    f"the chat template that was given is invalid: {reason}"
                ) from None

    def sampling_params(self, **given: Any) -> SamplingParams:
        """`given`, over what the model's authors recommend."""
        fields: dict[str, Any] = self.info.sampling_defaults | given
        return SamplingParams(**fields)

    def text_job(
        self,
        text: str,
        params: SamplingParams,
        *,
        add_special_tokens: bool = True,
        truncate_prompt_tokens: int | None = None,
    ) -> Job:
        params = self._checked(params)
        keep = self._num_kept(truncate_prompt_tokens, params)
        start = self._num_skipped(text, keep, "prompt")
        ids = self.tokenizer.encode(text[start:], add_special_tokens=add_special_tokens)
        return self._job(text, ids, params, keep, "prompt")

    def token_job(
        self,
        token_ids: Sequence[Any],
        params: SamplingParams,
        *,
        truncate_prompt_tokens: int | None = None,
    ) -> Job:
        params = self._checked(params)
        keep = self._num_kept(truncate_prompt_tokens, params)
        return self._job(None, token_ids, params, keep, "prompt")

    def chat_job(
        self,
        messages: object,
        params: SamplingParams,
        options: ChatOptions = PLAIN_CHAT,
        *,
        truncate_prompt_tokens: int | None = None,
    ) -> Job:
        params = checked_params(params, self.info)
        keep = self._num_kept(truncate_prompt_tokens, params)
        template, prompt, parts = self._render(messages, options)
        escaper = template.escaper
        if parts and keep is not None:
            raise RequestError(
                "truncate_prompt_tokens could cut through an image: leave it out",
                "truncate_prompt_tokens",
            )
        text = escaper.unmask(prompt.masked)
        # Masks only lengthen a text, so no less of it is left than of the plain one.
        ids = escaper.encode(prompt.masked[self._num_skipped(text, keep, "messages") :])
        ids, images = self._images.expand(ids, parts) if self._images and parts else (ids, [])
        job = self._job(text, ids, params, keep, "messages")
        planner = ReplyPlanner(template, self.tokenizer, self._checked)
        reply, params = planner.plan(prompt, options, params)
        return msgspec.structs.replace(job, params=params, reply=reply, images=tuple(images))

    def chat_token_ids(self, messages: object, options: ChatOptions = PLAIN_CHAT) -> list[int]:
        """The prompt of `chat_job`, whether or not it fits the context."""
        template, prompt, parts = self._render(messages, options)
        ids = template.escaper.encode(prompt.masked)
        return self._images.expand(ids, parts)[0] if self._images and parts else ids

    def embedding_jobs(
        self, inputs: Sequence[str | Sequence[Any]], params: PoolingParams, param: str
    ) -> list[Job]:
        """Each input is a text or token ids."""
        read = self._embedding_inputs.read(inputs, params, param)
        return [Job(None, ids, _NO_OUTPUT, pooling=request) for ids, request in read]

    def score_jobs(
        self, queries: Sequence[str], documents: Sequence[str], params: PoolingParams
    ) -> list[Job]:
        read = self._pair_inputs.read(queries, documents, params)
        return [Job(None, ids, _NO_OUTPUT, pooling=request) for ids, request in read]

    @cached_property
    def _embedding_inputs(self) -> EmbeddingInputs:
        return EmbeddingInputs(self.info, self.tokenizer.longest_token)

    @cached_property
    def _pair_inputs(self) -> PairInputs:
        return PairInputs(self.info, self.tokenizer.longest_token)

    @cached_property
    def _chat(self) -> ChatTemplate:
        return ChatTemplate(self._spec, self.tokenizer, self._formats)

    @cached_property
    def _tool_chat(self) -> ChatTemplate:
        spec = dataclasses.replace(self._spec, chat_template=self._spec.tool_use_template)
        return ChatTemplate(spec, self.tokenizer, self._formats)

    def _render(self, messages: object, options: ChatOptions) -> _Rendering:
        if options.tools and self._spec.tool_use_template:
            if not self._spec.chat_template:
                return self._render_with(self._tool_chat, messages, options)
            # The default template can be taught any tool. This one may ask for calls that no
            # parser reads or, as Hermes' does for a nullable parameter, fail.
            with suppress(RequestError):
                if self._tool_chat.dialect.calls is not TAUGHT:
                    return self._render_with(self._tool_chat, messages, options)
        return self._render_with(self._chat, messages, options)

    def _render_with(
        self, template: ChatTemplate, messages: object, options: ChatOptions
    ) -> _Rendering:
        if self._images:
            return template, *self._images.render(template, messages, options)
        return template, template.render(messages, options), []

    def _checked(self, params: SamplingParams) -> SamplingParams:
        return self._grammars.checked(checked_params(params, self.info))

    def _num_kept(self, asked: int | None, params: SamplingParams) -> int | None:
        context = self.info.max_model_len
        if asked == -1:
            return max(1, context - (1 if params.max_tokens is None else params.max_tokens))
        if asked is not None:
            check_number("truncate_prompt_tokens", asked, Integral, 1, context)
        return asked

    def _num_skipped(self, text: str, keep: int | None, param: str) -> int:
        """How many characters at the start of `text` need not be tokenized.

        That takes a hundred times a text's size in memory, so what cannot fit is refused first.
        """
        if len(text) <= QUICK_TO_TOKENIZE:
            return 0
        longest = self.tokenizer.longest_token
        if keep is not None:
            return max(0, len(text) - keep * longest - QUICK_TO_TOKENIZE)
        if (fewest_tokens := len(text) // longest) > self.info.max_model_len:
            raise prompt_too_long(f"at least {fewest_tokens}", self.info, param)
        return 0

    def _job(
        self,
        text: str | None,
        ids: Sequence[Any],
        params: SamplingParams,
        keep: int | None,
        param: str,
    ) -> Job:
        if keep is not None and len(ids) > keep:
            text, ids = None, ids[-keep:]
        check_prompt_length(len(ids), params, self.info, param)
        # Encoded text is checked too: a tokenizer can know more tokens than its model does.
        return Job(text, checked_token_ids(ids, self.info, param), params)
