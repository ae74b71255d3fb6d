"""Steps of whole sequences."""

from collections.abc import Collection

from hotshoe.engine.blocks import BlockPool
from hotshoe.engine.capacity import StepLimits
from hotshoe.engine.pooling.plan import PoolingPlan
from hotshoe.engine.scheduler import Scheduler
from hotshoe.engine.sequence import Chunk
from hotshoe.engine.supplier import Supplier


class WholeScheduler(Scheduler):
    """Calls take turns, a sequence each, so a large one delays a small one by little."""

    def __init__(
        self,
        blocks: BlockPool,
        limits: StepLimits,
        suppliers: Collection[Supplier],
        plan: PoolingPlan,
    ) -> None:
        super().__init__(blocks, limits, suppliers)
        self._step_tokens = plan.step_tokens
        self._first_token = "cls" in plan.settings.modes
        """A chunk's output is the first token that is pooled, and otherwise its last."""

    def schedule(self) -> list[Chunk]:
        chunks, room = list[Chunk](), self._step_tokens
        while self._has_seat() and (sequence := next(self._startable(self.waiting.heads()), None)):
            length, params = len(sequence.token_ids), sequence.request.pooling
            if (chunks and length > room) or not self._admit(sequence):
                break
            self.waiting.send_back(sequence.group)
            output = params.num_skipped if params and self._first_token else length - 1
            chunks.append(Chunk(sequence, 0, length, range(output, output + 1)))
            room -= length
        return chunks
