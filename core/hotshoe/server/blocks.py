"""A reply as a row of blocks, which is how Responses and Messages both give it."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

import msgspec

from hotshoe.errors import EngineError
from hotshoe.server.exchange import Exchange, Json
from hotshoe.text.stream import Delta

Events = Iterator[Json]
Kind = Literal["reasoning", "text", "call"]

_encode = msgspec.json.Encoder().encode


@dataclass
class Block:
    index: int
    kind: Kind
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """For a call, its arguments."""
        return "".join(self.pieces)


class BlockExchange(Exchange):
    """For one choice. A protocol gives the events of each block's life, and the whole reply."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self.last_delta: Delta | None = None

    @abstractmethod
    def begun(self) -> Events: ...

    @abstractmethod
    def opened(self, block: Block) -> Events: ...

    @abstractmethod
    def grew(self, block: Block, piece: str) -> Events: ...

    @abstractmethod
    def closed(self, block: Block) -> Events: ...

    @abstractmethod
    def ended(self) -> Events: ...

    @abstractmethod
    def failed(self, error: EngineError) -> Events: ...

    @abstractmethod
    def reply(self) -> Json: ...

    @property
    def num_prompt_tokens(self) -> int:
        return len(self.generation.jobs[0].token_ids)

    @property
    def num_cached_tokens(self) -> int:
        return self.generation.num_cached_tokens.get(0, 0)

    def whole(self, choices: list[Delta]) -> Json:
        list(self.advance(choices[0]))
        return self.reply()

    def events(self, delta: Delta) -> bytes:
        return self._framed(self.advance(delta))

    def last_events(self, error: EngineError | None) -> bytes:
        return self._framed(self.ended() if error is None else self.failed(error))

    def advance(self, delta: Delta) -> Events:
        if self.last_delta is None:
            yield from self.begun()
        self.last_delta = delta
        # One delta can end a call and go on with text.
        for call in delta.tool_calls:
            if call.id is None:
                yield from self._extend("call", call.arguments)
        yield from self._extend("reasoning", delta.reasoning)
        yield from self._extend("text", delta.text)
        for call in delta.tool_calls:
            if call.id is not None:
                yield from self._open(Block(len(self.blocks), "call", call.id, call.name or ""))
                yield from self._extend("call", call.arguments)
        if delta.finish_reason is not None and self.blocks:
            yield from self.closed(self.blocks[-1])

    def _extend(self, kind: Kind, piece: str) -> Events:
        if piece:
            if not self.blocks or self.blocks[-1].kind != kind:
                yield from self._open(Block(len(self.blocks), kind))
            self.blocks[-1].pieces.append(piece)
            yield from self.grew(self.blocks[-1], piece)

    def _open(self, block: Block) -> Events:
        self.blocks.append(block)
        if block.index:
            yield from self.closed(self.blocks[-2])
        yield from self.opened(block)

    def _framed(self, events: Events) -> bytes:
        return b"".join(
            b"event: %b\ndata: %b\n\n" % (event["type"].encode(), _encode(event))
            for event in events
        )


def parsed_arguments(block: Block) -> Json:
    """A call's arguments. One that was cut short has none."""
    try:
        return msgspec.json.decode(block.text, type=Json)
    except (msgspec.DecodeError, RecursionError):
        return {}
