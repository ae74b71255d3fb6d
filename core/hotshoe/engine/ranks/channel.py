"""Messages between ranks, in host memory. They are msgpack, so none can carry code."""

from typing import Any

import msgspec
import torch
from torch import Tensor

from hotshoe.config import dtype_name
from hotshoe.engine.ranks.groups import Group

_LENGTH_BYTES = 8
_FIRST_BYTES = 1 << 13
"""Most steps fit in one message of this size. What does not follows in a second."""


def _encode(value: object) -> object:
    if isinstance(value, range):
        return value.start, value.stop, value.step
    if isinstance(value, Tensor):
        data = value.reshape(-1).contiguous().view(torch.uint8).numpy().data
        return dtype_name(value.dtype), tuple(value.shape), data
    raise NotImplementedError(type(value))


def _decode(kind: type, value: Any) -> object:
    if kind is range:
        return range(*value)
    name, shape, data = value
    if not data:
        return torch.empty(shape, dtype=getattr(torch, name))
    return _tensor_of(bytearray(data)).view(getattr(torch, name)).view(shape)


def _tensor_of(data: bytearray) -> Tensor:
    return torch.frombuffer(data, dtype=torch.uint8)


class Channel:
    def __init__(self, everyone: Group) -> None:
        self._everyone = everyone
        self._first = bytearray(_FIRST_BYTES)
        self._first_tensor = _tensor_of(self._first)

    def announce(self, message: object) -> None:
        """By rank 0, while the others `listen`."""
        body = msgspec.msgpack.encode(message, enc_hook=_encode)
        data = len(body).to_bytes(_LENGTH_BYTES) + body
        self._first[: len(data)] = data[:_FIRST_BYTES]
        self._everyone.broadcast(self._first_tensor)
        if rest := bytearray(data[_FIRST_BYTES:]):
            self._everyone.broadcast(_tensor_of(rest))

    def listen(self, kind: Any) -> Any:
        self._everyone.broadcast(self._first_tensor)
        end = _LENGTH_BYTES + int.from_bytes(self._first[:_LENGTH_BYTES])
        if rest := bytearray(max(end - _FIRST_BYTES, 0)):
            self._everyone.broadcast(_tensor_of(rest))
        body = self._first[_LENGTH_BYTES:end] + rest
        return msgspec.msgpack.decode(body, type=kind, dec_hook=_decode)

    def exchange(self, value: object, kind: Any) -> list[Any]:
        size, own = self._everyone.size, msgspec.msgpack.encode(value, enc_hook=_encode)
        lengths, ones = torch.empty(size, dtype=torch.int64), [1] * size
        self._everyone.all_to_all(lengths, torch.full_like(lengths, len(own)), ones, ones)
        taken, copies = lengths.tolist(), _tensor_of(bytearray(own * size))
        bodies = torch.empty(sum(taken), dtype=torch.uint8)
        self._everyone.all_to_all(bodies, copies, taken, [len(own)] * size)
        decoder = msgspec.msgpack.Decoder(kind, dec_hook=_decode)
        return [decoder.decode(body.numpy().data) for body in bodies.split(taken)]
