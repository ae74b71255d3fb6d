"""What the server asks of a plugin that runs replicas. It imports little, as commands load it."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Protocol

from hotshoe.config import EngineConfig
from hotshoe.errors import ConfigError
from hotshoe.installing import install_advice

# Not a hook: to ask those is to import every plugin, and torch with them, in the HTTP process.
_ENTRY_POINT_GROUP = "hotshoe.replicas"


@dataclass(frozen=True)
class Scaling:
    """How many engines a model has."""

    min_replicas: int
    max_replicas: int
    target_queue_depth: int
    """The sequences, running or waiting, that one replica should hold."""
    downscale_delay: int
    """Seconds."""

    def __post_init__(self) -> None:
        if self.max_replicas < self.min_replicas:
            raise ConfigError(
                f"--max-replicas {self.max_replicas} is below --replicas {self.min_replicas}: "
                "raise it, or leave it out"
            )


class Link(Protocol):
    """The server's end of one replica's `Relay`."""

    name: str
    """Tells an operator where the replica is."""
    is_retiring: bool
    """It is to get no more requests, and to be closed when it has none left."""

    def send(self, data: bytes, /) -> None:
        """Pass `data` to `Relay.send`, in order."""

    def receive(self) -> AsyncIterator[bytes]:
        """What `Relay.receive` yields. It ends only by raising `EngineError`."""

    def close(self) -> None:
        """After `receive`: end the replica. Unless it was retiring, another takes its place."""


Launcher = Callable[
    [Sequence[tuple[EngineConfig, Scaling]], str | None],
    AbstractContextManager[Sequence[AsyncIterator[Link]]],
]
"""Takes models and a cluster's address, and keeps their replicas running for the length of a block.

Each model's iterator yields a link as each replica starts, or raises if none ever will.
"""


def find_launcher() -> Launcher:
    for entry in entry_points(group=_ENTRY_POINT_GROUP):
        launcher: Launcher = entry.load()
        return launcher
    raise ConfigError(
        f"replicas and extra models need the hotshoe-ray plugin: {install_advice('./plugins/ray')}"
    )
