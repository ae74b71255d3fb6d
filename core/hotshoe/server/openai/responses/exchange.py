"""A response, and the events that build it."""

import itertools
import secrets
import time
from collections.abc import Sequence

from hotshoe.errors import EngineError
from hotshoe.frontend import Frontend
from hotshoe.generation import Generation
from hotshoe.server.blocks import Block, BlockExchange, Events, parsed_arguments
from hotshoe.server.body import Body
from hotshoe.server.errors import describe_error
from hotshoe.server.exchange import Json
from hotshoe.server.fields import sampling_fields, served_name
from hotshoe.server.openai.responses.request import read_request
from hotshoe.server.openai.responses.scores import TextScores
from hotshoe.server.openai.responses.tools import Reference, Toolbox
from hotshoe.text.stream import Delta

# By an item's type: the prefix of its id, the name of its events, and the field that they fill.
_ITEMS = {
    "reasoning": ("rs", "reasoning_text", "text"),
    "message": ("msg", "output_text", "text"),
    "function_call": ("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input", "input"),
}


class ResponsesExchange(BlockExchange):
    def __init__(self, body: Body, frontend: Frontend, model_names: Sequence[str]) -> None:
        super().__init__()
        request = read_request(body)
        model = served_name(request.model, model_names)
        params = frontend.sampling_params(
            **{"max_tokens": request.max_output_tokens, **sampling_fields(body)},
            logprobs=request.logprobs,
            structured_outputs=request.structured_outputs(),
        )
        self._toolbox = Toolbox(request.tools, request.tool_choice)
        messages, options = request.chat(self._toolbox)
        job = frontend.chat_job(messages, params, options)
        self.generation = Generation([job], request.cache_salt)
        self.streamed = request.stream
        self._key = secrets.token_hex(16)
        self._sequence_numbers = itertools.count()
        self._logprobs: dict[int, list[Json]] = {}
        """By block."""
        self._scores = TextScores(frontend.tokenizer)
        self._envelope = {
            "id": f"resp_{self._key}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "instructions": request.instructions,
            "max_output_tokens": params.max_tokens,
            "temperature": params.temperature,
            "top_p": params.top_p,
            "top_logprobs": request.top_logprobs,
            "tools": self._toolbox.offered,
            "tool_choice": request.tool_choice,
            "parallel_tool_calls": request.parallel_tool_calls,
            "text": {"format": request.format},
            "reasoning": {"effort": request.reasoning.effort, "summary": None},
            "metadata": request.metadata,
            "background": False,
            "previous_response_id": None,
            "store": False,
            "truncation": "disabled",
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }

    def advance(self, delta: Delta) -> Events:
        self._scores.add(delta)
        return super().advance(delta)

    def reply(self) -> Json:
        generation, is_cut = self.generation, self._is_cut
        return self._response(
            "incomplete" if is_cut else "completed",
            completed_at=None if is_cut else int(time.time()),
            incomplete_details={"reason": "max_output_tokens"} if is_cut else None,
            usage={
                "input_tokens": self.num_prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": self.num_cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": generation.num_output_tokens,
                "output_tokens_details": {"reasoning_tokens": generation.num_reasoning_tokens},
                "total_tokens": self.num_prompt_tokens + generation.num_output_tokens,
            },
        )

    def begun(self) -> Events:
        yield self._event("created", response=self._response("in_progress"))
        yield self._event("in_progress", response=self._response("in_progress"))

    def opened(self, block: Block) -> Events:
        item = self._item(block) | {"status": "in_progress"}
        if block.kind != "call":
            item["content"] = []
        yield self._event("output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            yield self._event_in(block, "content_part.added", part=self._part(block))

    def grew(self, block: Block, piece: str) -> Events:
        kind, fields = self._type(block), {}
        if block.kind == "text":
            fields["logprobs"] = self._scores.of(piece)
            self._logprobs.setdefault(block.index, []).extend(fields["logprobs"])
        elif block.kind == "call":
            self._scores.skip()
        if kind != "custom_tool_call":  # Its text is known only once its JSON is whole.
            yield self._event_in(block, f"{_ITEMS[kind][1]}.delta", delta=piece, **fields)

    def closed(self, block: Block) -> Events:
        item = self._item(block)
        _, name, key = _ITEMS[item["type"]]
        if block.kind == "call":
            if key == "input":
                yield self._event_in(block, f"{name}.delta", delta=item[key])
            yield self._event_in(block, f"{name}.done", name=item["name"], **{key: item[key]})
        else:
            [part] = item["content"]
            fields = {each: part[each] for each in (key, "logprobs") if each in part}
            yield self._event_in(block, f"{name}.done", **fields)
            yield self._event_in(block, "content_part.done", part=part)
        yield self._event("output_item.done", output_index=block.index, item=item)

    def ended(self) -> Events:
        response = self.reply()
        yield self._event(response["status"], response=response)

    def failed(self, error: EngineError) -> Events:
        if self.last_delta is None:
            yield from self.begun()
        cause = {"code": "server_error", "message": str(error)}
        # OpenAI's SDK raises on the inner `error`, and Codex waits for `response.failed`.
        event = self._event("error", **cause, param=None, **describe_error(error)[1])
        yield event | {"type": "error"}
        yield self._event("failed", response=self._response("failed", error=cause))

    @property
    def _is_cut(self) -> bool:
        is_long = self.last_delta is not None and self.last_delta.finish_reason == "length"
        return is_long or self.generation.error is not None

    def _response(self, status: str, **fields: object) -> Json:
        output = list(map(self._item, self.blocks))
        return {**self._envelope, "status": status, "output": output, **fields}

    def _tool(self, block: Block) -> Reference:
        # A model can call a tool that it was not given.
        return self._toolbox.by_flat_name.get(block.name) or Reference("function", block.name)

    def _type(self, block: Block) -> str:
        if block.kind == "call":
            return "custom_tool_call" if self._tool(block).type == "custom" else "function_call"
        return "message" if block.kind == "text" else "reasoning"

    def _id(self, block: Block) -> str:
        return f"{_ITEMS[self._type(block)][0]}_{self._key}{block.index:02}"

    def _item(self, block: Block) -> Json:
        kind = self._type(block)
        status = "incomplete" if self._is_cut and block is self.blocks[-1] else "completed"
        item: Json = {"id": self._id(block), "type": kind, "status": status}
        if kind == "message":
            return item | {"role": "assistant", "content": [self._part(block)]}
        if kind == "reasoning":
            return item | {"summary": [], "content": [self._part(block)]}
        tool = self._tool(block)
        item |= {"call_id": block.call_id, "name": tool.name}
        if tool.namespace:
            item["namespace"] = tool.namespace
        if kind == "function_call":
            return item | {"arguments": block.text}
        text = parsed_arguments(block).get("input")
        return item | {"input": text if isinstance(text, str) else block.text}

    def _part(self, block: Block) -> Json:
        if block.kind == "reasoning":
            return {"type": "reasoning_text", "text": block.text}
        logprobs = self._logprobs.get(block.index, [])
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": logprobs}

    def _event(self, kind: str, /, **fields: object) -> Json:
        number = next(self._sequence_numbers)
        return {"type": f"response.{kind}", "sequence_number": number, **fields}

    def _event_in(self, block: Block, kind: str, /, **fields: object) -> Json:
        if block.kind != "call":
            fields["content_index"] = 0
        return self._event(kind, item_id=self._id(block), output_index=block.index, **fields)
