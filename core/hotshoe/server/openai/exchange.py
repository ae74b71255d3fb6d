"""The envelope that chat and completions share: ids, usage and the framing of a stream."""

import secrets
import time
from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import msgspec

from hotshoe.errors import EngineError
from hotshoe.frontend import Job
from hotshoe.generation import Generation
from hotshoe.server.errors import describe_error
from hotshoe.server.exchange import Exchange, Json
from hotshoe.server.fields import CommonFields
from hotshoe.text.stream import Delta

_encode = msgspec.json.Encoder().encode


def finite(logprob: float) -> float:
    """JSON has no infinity. This is OpenAI's value for a token that is all but impossible."""
    return logprob if logprob > -9999.0 else -9999.0


def _event(payload: Json) -> bytes:
    return b"data: %b\n\n" % _encode(payload)


class OpenAIExchange(Exchange):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, fields: CommonFields, model: str, jobs: Sequence[Job]) -> None:
        self.generation = Generation(jobs, fields.cache_salt)
        self.streamed = fields.stream
        self._num_prompt_tokens = sum(len(job.token_ids) for job in jobs)
        self._include_usage = fields.stream_options.include_usage
        self._usage_in_each_chunk = fields.stream_options.continuous_usage_stats
        self._envelope: Json = {
            "id": f"{self.id_prefix}-{secrets.token_hex(16)}",
            "object": self.chunk_object if self.streamed else self.whole_object,
            "created": int(time.time()),
            "model": model,
        }
        if self._include_usage and not self._usage_in_each_chunk:
            self._envelope["usage"] = None
        # Encoded once: from one token to the next, only the choice changes.
        self._chunk_start = b'data: %b,"choices":[' % _encode(self._envelope)[:-1]

    @abstractmethod
    def whole_choice(self, choice: Delta) -> Json: ...

    def chunk(self, choice: Json) -> bytes:
        usage = b',"usage":%b' % _encode(self._usage()) if self._usage_in_each_chunk else b""
        return b"%b%b]%b}\n\n" % (self._chunk_start, _encode(choice), usage)

    def whole(self, choices: list[Delta]) -> Json:
        return self._with_usage([self.whole_choice(choice) for choice in choices])

    def last_events(self, error: EngineError | None) -> bytes:
        last = b""
        if error is not None:
            last = _event(describe_error(error)[1])
        elif self._include_usage:
            last = _event(self._with_usage([]))
        return last + b"data: [DONE]\n\n"

    def _with_usage(self, choices: list[Json]) -> Json:
        return {**self._envelope, "choices": choices, "usage": self._usage()}

    def _usage(self) -> Json:
        generation = self.generation
        return {
            "prompt_tokens": self._num_prompt_tokens,
            "completion_tokens": generation.num_output_tokens,
            "total_tokens": self._num_prompt_tokens + generation.num_output_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(generation.num_cached_tokens.values())},
            "completion_tokens_details": {"reasoning_tokens": generation.num_reasoning_tokens},
        }
