"""/v1/messages"""

import secrets
from collections.abc import Sequence

from hotshoe.errors import EngineError
from hotshoe.frontend import Frontend
from hotshoe.generation import Generation
from hotshoe.server.anthropic.conversation import signature
from hotshoe.server.anthropic.errors import describe_error
from hotshoe.server.anthropic.request import read_request
from hotshoe.server.blocks import Block, BlockExchange, Events, parsed_arguments
from hotshoe.server.body import Body
from hotshoe.server.exchange import Json
from hotshoe.server.fields import sampling_fields, served_name

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesExchange(BlockExchange):
    def __init__(self, body: Body, frontend: Frontend, model_names: Sequence[str]) -> None:
        super().__init__()
        request = read_request(body)
        self._model = served_name(request.model, model_names)
        sampling = {"max_tokens": None, "stop": request.stop_sequences, **sampling_fields(body)}
        params = frontend.sampling_params(
            **sampling, structured_outputs=request.structured_outputs()
        )
        messages, options = request.chat()
        job = frontend.chat_job(messages, params, options)
        self.generation = Generation([job], request.cache_salt)
        self.streamed = request.stream
        self._id = f"msg_{secrets.token_hex(16)}"
        self._max_tokens = params.max_tokens
        self._omits_thinking = request.thinking.display == "omitted"

    def reply(self) -> Json:
        return self._message(list(map(self._content, self.blocks)), self._ending())

    def begun(self) -> Events:
        message = self._message([], {"stop_reason": None, "stop_sequence": None})
        yield {"type": "message_start", "message": message}

    def opened(self, block: Block) -> Events:
        content = self._content(block)
        if block.kind == "reasoning":
            content["signature"] = ""
        yield {"type": "content_block_start", "index": block.index, "content_block": content}

    def grew(self, block: Block, piece: str) -> Events:
        if not (block.kind == "reasoning" and self._omits_thinking):
            yield _block_delta(block, *_DELTAS[block.kind], piece)

    def closed(self, block: Block) -> Events:
        if block.kind == "reasoning":
            value = self._content(block)["signature"]
            yield _block_delta(block, "signature_delta", "signature", value)
        yield {"type": "content_block_stop", "index": block.index}

    def ended(self) -> Events:
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def failed(self, error: EngineError) -> Events:
        yield describe_error(error)[1]

    def _message(self, content: list[Json], ending: Json) -> Json:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": content,
            **ending,
            "usage": self._usage(),
        }

    def _content(self, block: Block) -> Json:
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        if block.kind == "call":
            arguments = parsed_arguments(block)
            return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}
        shown, omitted = ("", block.text) if self._omits_thinking else (block.text, "")
        return {"type": "thinking", "thinking": shown, "signature": signature(omitted)}

    def _ending(self) -> Json:
        assert self.last_delta is not None
        finish, stop = self.last_delta.finish_reason, self.last_delta.stop_reason
        reason, sequence = "end_turn", None
        if finish == "tool_calls":
            reason = "tool_use"
        elif finish == "length":
            is_as_asked = self.generation.num_output_tokens == self._max_tokens
            reason = "max_tokens" if is_as_asked else "model_context_window_exceeded"
        elif isinstance(stop, str):
            reason, sequence = "stop_sequence", stop
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self) -> Json:
        # The three counts of input add up to the prompt.
        return {
            "input_tokens": self.num_prompt_tokens - self.num_cached_tokens,
            "cache_read_input_tokens": self.num_cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.generation.num_output_tokens,
            "output_tokens_details": {"thinking_tokens": self.generation.num_reasoning_tokens},
        }


def _block_delta(block: Block, kind: str, key: str, value: str) -> Json:
    delta = {"type": kind, key: value}
    return {"type": "content_block_delta", "index": block.index, "delta": delta}
