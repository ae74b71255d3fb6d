"""What some sequences need before they can start: encoded images, or a slot for an adapter."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from hotshoe.engine.queue import WaitingQueue
from hotshoe.engine.sequence import Sequence


class Supplier(ABC):
    @abstractmethod
    def advance(self, running: list[Sequence], waiting: WaitingQueue) -> Mapping[Sequence, str]:
        """Do a little work before a step. Returns the sequences that must fail, and why."""

    @abstractmethod
    def may_start(self, sequence: Sequence) -> bool:
        """The scheduler passes over a waiting sequence until it may."""

    def note_start(self, sequence: Sequence) -> None:  # noqa: B027
        """It has been admitted, perhaps not for the first time."""
