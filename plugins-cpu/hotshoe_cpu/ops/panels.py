"""Weights of one kind, repacked once into panels."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from hotshoe.spec import Activate, DenseWeight, Gate, LayerNorm, Mirrored, RmsNorm, Rows, Weight
from hotshoe_cpu.backend import Backend, name_of
from hotshoe_cpu.calls import NO_ACTIVATION, Lookup, Multiply, PackRows, Repack
from hotshoe_cpu.geometry import GROUP, round_up
from hotshoe_cpu.memory import map_pages
from hotshoe_cpu.ops.rowwise import ACTIVATIONS, activation_of, norm_vectors


class Panels(ABC):
    """Weights stacked by output. A gate's two are interleaved, a register of each by turns."""

    tensor: Tensor

    def __init__(
        self,
        backend: Backend,
        weights: Sequence[Any],
        bias: Tensor | None = None,
        gate: Gate | Activate | None = None,
        norm: RmsNorm | LayerNorm | None = None,
    ) -> None:
        self.backend = self.choose_backend(backend, weights[0])
        self._activation = ACTIVATIONS[activation_of(gate)] if gate else NO_ACTIVATION
        self._gated = isinstance(gate, Gate)
        self.width = weights[0].shape[1]
        self.num_groups = round_up(self.width, GROUP) // GROUP
        # What a subclass adds to each of the three calls.
        self.lookup_extras: dict[str, Any] = {}
        self.pack_extras: dict[str, Any] = {}
        self.multiply_extras: dict[str, Any] = {}

        lanes, panel = backend.geometry.isa.lanes, backend.geometry.panel
        sizes = [weight.shape[0] for weight in weights]
        if not self._gated:
            firsts, spacing = [sum(sizes[:index]) for index in range(len(sizes))], lanes
            self.num_outputs = num_packed = sum(sizes)
        else:
            firsts, spacing = [0, lanes], 2 * lanes
            self.num_outputs, num_packed = sizes[0], 2 * round_up(sizes[0], lanes)
        num_packed = round_up(num_packed, panel)
        self.repack(num_packed // panel, weights, firsts, spacing)

        self._bias = None
        if bias is not None:
            self._bias = torch.zeros(num_packed)
            for part, first in zip(bias.float().split_with_sizes(sizes), firsts, strict=True):
                self._bias[self.outputs(len(part), first, spacing)] = part
        order = self.pack_extras.get("order", slice(None))
        weight, shift = (
            None if vector is None else backend.floats(vector[order])
            for vector in (norm_vectors(norm) if norm else (None, None))
        )
        self._norm = weight, shift, norm.eps if norm else 0.0

    @staticmethod
    @abstractmethod
    def choose_backend(backend: Backend, weight: Any) -> Backend: ...

    @staticmethod
    @abstractmethod
    def alike(first: Any, second: Weight) -> bool:
        """Whether two weights can share panels."""

    @abstractmethod
    def repack(
        self, num_panels: int, weights: Sequence[Any], firsts: Sequence[int], spacing: int
    ) -> None:
        """Set `tensor`, and any extras."""

    def outputs(self, num_rows: int, first: int, spacing: int) -> NDArray[np.int64]:
        """Which of the panels' outputs each row of a weight becomes."""
        rows, lanes = np.arange(num_rows, dtype=np.int64), self.backend.geometry.isa.lanes
        return first + rows // lanes * spacing + rows % lanes

    def lookup(self, out: Tensor, token_ids: Mirrored, rows: Rows) -> None:
        arguments = out, self.tensor, token_ids.device, rows.device, self.width
        self.backend.run(Lookup(*arguments, **self.lookup_extras))

    def project(self, out: Tensor, x: Tensor, rows: Rows, accumulate: bool = False) -> None:
        num_rows = round_up(len(x), self.backend.geometry.tile_rows)
        strips = self.backend.device.shared("strips", num_rows * self.strip_row_bytes)
        self.backend.run(*self.calls(out, x, rows.device, strips, accumulate))

    @property
    def strip_row_bytes(self) -> int:
        return self.backend.geometry.strip_row_bytes * self.num_groups

    def calls(
        self, out: Tensor, x: Tensor, count: Tensor, strips: Tensor, accumulate: bool = False
    ) -> tuple[PackRows, Multiply]:
        return (
            PackRows(strips, x, count, self.width, *self._norm, **self.pack_extras),
            Multiply(
                out,
                strips,
                self.tensor,
                count,
                num_panels=len(self.tensor),
                panel_size=self.tensor.shape[1],
                num_groups=self.num_groups,
                num_outputs=self.num_outputs,
                bias=self._bias,
                activation=self._activation,
                gated=self._gated,
                accumulate=accumulate,
                **self.multiply_extras,
            ),
        )


class DensePanels(Panels):
    @staticmethod
    def choose_backend(backend: Backend, weight: DenseWeight) -> Backend:
        stored = name_of(weight.tensor.dtype)
        if stored == "bfloat16" != backend.geometry.dtype:
            # The model's inputs must not be rounded to a type that only this weight has.
            return backend.variant("dense", narrow=stored)
        return backend.variant("dense", dtype=stored)

    @staticmethod
    def alike(first: DenseWeight, second: Weight) -> bool:
        return isinstance(second, DenseWeight) and first.tensor.dtype == second.tensor.dtype

    def repack(
        self, num_panels: int, weights: Sequence[DenseWeight], firsts: Sequence[int], spacing: int
    ) -> None:
        device, geometry = self.backend.device, self.backend.geometry
        shape = (num_panels, geometry.dense_panel_size(self.num_groups))
        self.tensor = device.allocate(shape, weights[0].tensor.dtype)
        sources = [weight.tensor.contiguous() for weight in weights]
        if self.width % geometry.depth:
            sources = [functional.pad(source, (0, 1)) for source in sources]
        addresses = np.zeros(num_panels * geometry.panel, dtype=np.int64)
        for source, first in zip(sources, firsts, strict=True):
            rows = source.data_ptr() + np.arange(len(source)) * source[0].nbytes
            addresses[self.outputs(len(source), first, spacing)] = rows

        # Room for every group to spill, of which few pages are ever touched.
        spill_bytes, count = geometry.spill_bytes, torch.zeros(1, dtype=torch.int64)
        room = map_pages(num_panels * self.num_groups * spill_bytes, huge=False)
        table, width = torch.from_numpy(addresses), sources[0].shape[1]
        self.backend.run(Repack(self.tensor, num_panels, table, width, room, count))
        spills = torch.from_numpy(room.numpy()[: -int(count) * spill_bytes].copy())
        self.lookup_extras = self.multiply_extras = {"spills": spills}
