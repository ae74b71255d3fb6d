"""What turns a scheduled step into outputs: a decoder, or a pooler."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import NamedTuple

from hotshoe.engine.sequence import Chunk
from hotshoe.messages import EngineOutput


class Pending(NamedTuple):
    outputs: Callable[[], Iterable[EngineOutput]]
    """Waits for the device. A sequence that an output ends is dropped before the next is taken."""
    urgent: bool = False
    """They must be taken before another step is scheduled."""


class Stepper(ABC):
    @abstractmethod
    def launch(self, chunks: list[Chunk], overlapped: bool) -> Callable[[], Pending]:
        """Start the model, which is `overlapped` if the last step's outputs are still pending.

        Once they have been taken, the result starts to fetch this step's.
        """

    def count_guesses(self) -> tuple[int, int]:
        """How many tokens speculation has tried, and how many were right."""
        return 0, 0

    def restart(self) -> None:  # noqa: B027
        """Forget whatever a step that failed may have left half done."""
