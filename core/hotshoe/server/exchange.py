"""What a protocol supplies: how its request is read, and how its reply is written."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from hotshoe.errors import EngineError
from hotshoe.frontend import Frontend
from hotshoe.generation import Generation
from hotshoe.server.body import Body
from hotshoe.text.stream import Delta

T = TypeVar("T")

Json = dict[str, Any]


class Exchange(ABC):
    """One request in some protocol: the work that it asks for, and how its reply is written."""

    generation: Generation
    streamed: bool

    @abstractmethod
    def whole(self, choices: list[Delta]) -> object:
        """The JSON body of a reply that is not streamed."""

    @abstractmethod
    def events(self, delta: Delta) -> bytes:
        """The server-sent events for one delta, if any."""

    @abstractmethod
    def last_events(self, error: EngineError | None) -> bytes: ...


Reader = Callable[[Body, Frontend, Sequence[str]], T]
"""Takes a body, the model and its served names. It runs off the event loop."""
