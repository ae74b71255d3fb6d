"""The device's slots for adapters, and which rows of a step use each."""

import logging
from collections.abc import Sequence
from itertools import pairwise

import torch
from humanize import naturalsize
from torch import Tensor

from hotshoe.engine.batch import Batch, StepInput
from hotshoe.engine.capacity import StepLimits
from hotshoe.engine.lora.layout import Layout, Packed
from hotshoe.engine.lora.shares import layouts_of_others
from hotshoe.engine.ranks.team import ALONE, Command, Team
from hotshoe.engine.sequence import Chunk
from hotshoe.engine.staging import Staging
from hotshoe.errors import ConfigError
from hotshoe.spec import AdapterTiles, Binder, Device, LoraTarget, Mirrored, RowKernel, Rows, Step

logger = logging.getLogger("hotshoe")


class Put(Command):
    rank: int
    slot: int
    digest: str
    packed: Packed


class Bank(StepInput):
    """Its memory is allocated once the model has named all its layers."""

    def __init__(self, device: Device, layout: Layout, num_slots: int, team: Team = ALONE) -> None:
        self.layout = layout
        self.num_slots = num_slots
        self._device = device
        self._team = team
        self._slot_of: dict[str, int] = {}
        """By digest."""

    def bind(self, binder: Binder, targets: Sequence[LoraTarget], num_inputs: int) -> RowKernel:
        first = len(self.layout.parts)
        kernel = binder.bind(self.layout.add(targets, num_inputs))
        parts = slice(first, len(self.layout.parts))

        def run(out: Tensor, x: Tensor, rows: Rows) -> None:
            places = Mirrored(self._places.host[:, parts], self._places.device[:, parts])
            kernel(out, x, self._weights, places, rows)

        return run

    def allocate(self, limits: StepLimits) -> None:
        device, layout, num_slots = self._device, self.layout, self.num_slots
        if not layout.parts:
            raise ConfigError("this kind of model takes no LoRA adapters: leave those options out")
        layout.others = layouts_of_others(layout, self._team)
        size = num_slots * layout.slot_size * layout.dtype.itemsize
        most = naturalsize(size, binary=True)
        plan = f"{num_slots} adapters of rank {layout.max_rank} take up to {most}"
        if size > device.memory().free:
            raise ConfigError(f"{plan}, more than is free: lower max_loras or max_lora_rank")
        logger.info("LoRA: %s", plan)
        self._weights = device.allocate((num_slots, layout.slot_size), layout.dtype)
        places = torch.zeros(num_slots, len(layout.parts), 2, dtype=torch.int32)
        self._places = Mirrored(places.numpy(), device.upload(places))
        shapes: dict[str, tuple[int, ...]] = {}
        for name, num_rows in (("tokens", limits.tokens), ("outputs", limits.outputs)):
            shapes[f"{name} count"] = (1,)
            shapes[name] = (AdapterTiles.most(num_rows, num_slots), 2 + AdapterTiles.ROWS)
        self._staging = Staging(device, {name: (torch.int32, s) for name, s in shapes.items()})
        self._tokens, self._outputs = (
            AdapterTiles(self._staging.arrays[f"{name} count"], self._staging.arrays[name])
            for name in ("tokens", "outputs")
        )

    def put(self, slot: int, digest: str, packed: Packed) -> None:
        """A step that is still under way is not disturbed: the copies queue up behind it."""
        for rank, share in enumerate(packed.shares, 1):
            self._team.tell(Put(rank, slot, digest, share))
        self._device.copy_to_device(self._weights[slot, : len(packed.weights)], packed.weights)
        self._device.copy_to_device(self._places.device[slot], packed.places)
        self._places.host[slot] = packed.places.numpy()
        self._slot_of = {key: at for key, at in self._slot_of.items() if at != slot}
        self._slot_of[digest] = slot

    def gather(self, chunks: list[Chunk], batch: Batch) -> None:
        adapters = (chunk.sequence.request.adapter for chunk in chunks)
        batch.adapter_slots = [self._slot_of[each.digest] if each else -1 for each in adapters]

    def stage(self, batch: Batch, step: Step) -> Step:
        by_row: list[int] = []
        spans = pairwise(batch.query_starts)
        for slot, (start, end) in zip(batch.adapter_slots, spans, strict=True):
            by_row += [slot] * (end - start)
        self._tokens.arrange(by_row)
        self._outputs.arrange(by_row[row] for row in batch.output_rows)
        self._staging.to_device()
        step.tokens.adapters, step.outputs.adapters = self._tokens, self._outputs
        return step
