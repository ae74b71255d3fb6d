"""Linear layers. Every one, of every family, is loaded and bound here."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from itertools import accumulate as running_sums
from itertools import pairwise

import torch
from torch import Tensor

from hotshoe.layers.norms import StoredNorm
from hotshoe.layers.sharing import summed
from hotshoe.layers.unit_rows import with_unit_rows
from hotshoe.spec import (
    Activate,
    Gate,
    Linear,
    LoraTarget,
    ModelContext,
    Projection,
    RowKernel,
    Rows,
    Weight,
    Weights,
)

Indexes = slice | Tensor


@dataclass(frozen=True)
class StoredLinear:
    """Layers that share an input, and run as one matrix."""

    outputs: Mapping[str, int]
    """Of each layer, by the name that transformers gives it."""
    num_inputs: int
    bias: bool | None = False
    """None is a bias if one is stored."""
    _: KW_ONLY
    parts: tuple[int, ...] = ()
    """When one stored layer holds several, such as Q, K and V: the outputs of each."""
    turns: int = 1
    """The parts are cut into this many pieces, which are stored by turns."""
    transposed: bool = False
    """Stored as [inputs, outputs], as transformers' Conv1D is."""
    unit_rows: bool = False
    """Each output's weights are scaled to a length of 1."""
    fused_name: str | None = None
    """What adapters call these layers, if transformers has them as one."""

    @property
    def num_outputs(self) -> int:
        return sum(self.outputs.values())

    @property
    def sizes(self) -> Sequence[int]:
        """The outputs of each of the matrices that it is made of."""
        return self.parts or list(self.outputs.values())

    def bind(
        self,
        context: ModelContext,
        *,
        norm: StoredNorm | None = None,
        gate: Gate | Activate | None = None,
        accumulate: bool = False,
        kept: Sequence[Indexes] | None = None,
    ) -> RowKernel:
        """out (+)= gate(linear(norm(x))), with only the `kept` outputs of each matrix."""
        linear = self.load(context.weights, kept)
        loaded_norm = norm.load(context.weights) if norm else None
        whole = Projection(linear, loaded_norm, gate, accumulate)
        return _bind(whole, self.bind_lora(context, kept), context)

    def bind_lora(
        self, context: ModelContext, kept: Sequence[Indexes] | None = None
    ) -> RowKernel | None:
        """out += what each row's adapter adds to linear(x). None if no row can have one."""
        return None if self.unit_rows else context.lora(self._targets(kept), self.num_inputs)

    def load(self, weights: Weights, kept: Sequence[Indexes] | None = None) -> Linear:
        stored, rows = self._stored(weights), self._rows(kept)
        biases = self._biases(weights)
        if self.parts:
            stored, biases = stored * len(rows), biases * len(rows)
        matrices = [
            weights.prepare(name, matrix.select_rows(own))
            for (name, matrix), own in zip(stored, rows, strict=True)
        ]
        bias = torch.cat([b[own] for b, own in zip(biases, rows, strict=True)]) if biases else None
        return Linear(tuple(map(with_unit_rows, matrices) if self.unit_rows else matrices), bias)

    def load_share(self, context: ModelContext, inputs: slice | None = None) -> "InputShare":
        """A tensor rank's part of one plain layer: for those inputs, or for any that cut well."""
        shard, weights = context.shard, context.weights
        if shard.tensor_size == 1:
            return InputShare(self.load(weights), self._targets(None), None)
        assert len(self.sizes) == 1 and not self.unit_rows
        ((name, stored),), biases = self._stored(weights), self._biases(weights)
        if inputs is None:
            columns = shard.share(self.num_inputs)
            part, own = stored.select_columns(columns), _listed(stored.inputs_of(columns))
        else:
            part = stored.select_inputs(inputs)
            # Any input may stand for the padding, which is multiplied by zeros.
            own = torch.arange(inputs.start, inputs.start + part.shape[1]) % self.num_inputs
        bias = biases[0] if biases and shard.tensor_rank == 0 else None
        targets = [replace(target, inputs=own) for target in self._targets(None)]
        return InputShare(Linear((weights.prepare(name, part),), bias), targets, own)

    def _stored(self, weights: Weights) -> list[tuple[str, Weight]]:
        read = partial(weights.stored_matrix, transposed=self.transposed)
        sizes = {f"{layer}.weight": size for layer, size in self.outputs.items()}
        return [(name, read(name, size, self.num_inputs)) for name, size in sizes.items()]

    def _biases(self, weights: Weights) -> list[Tensor]:
        layers = self.outputs.items()
        if self.bias or (self.bias is None and all(f"{n}.bias" in weights for n, _ in layers)):
            return [weights.vector(f"{name}.bias", size) for name, size in layers]
        return []

    def _rows(self, kept: Sequence[Indexes] | None) -> Sequence[Indexes]:
        """Where the outputs of each matrix lie in its stored layer."""
        if not self.parts:
            return kept or [slice(0, size) for size in self.sizes]
        rows: Sequence[Indexes]
        if self.turns == 1:
            rows = [slice(*ends) for ends in pairwise(running_sums(self.parts, initial=0))]
        else:
            rows = self._rows_by_turns()
        if kept is None:
            return rows
        return [_listed(rows[part])[own] for part, own in enumerate(kept)]

    def _targets(self, kept: Sequence[Indexes] | None) -> list[LoraTarget]:
        outputs = {self.fused_name: self.num_outputs} if self.fused_name else self.outputs
        targets = [LoraTarget(name, size, self.num_inputs) for name, size in outputs.items()]
        if kept is None and self.turns == 1:
            return targets
        rows = [_listed(each) for each in self._rows(kept)]
        if self.fused_name:
            starts = running_sums(self.sizes, initial=0)
            rows = [each + start for each, start in zip(rows, starts, strict=False)]
        if len(targets) == 1:
            rows = [torch.cat(rows)]
        return [replace(target, outputs=own) for target, own in zip(targets, rows, strict=True)]

    def _rows_by_turns(self) -> list[Tensor]:
        rows = torch.arange(self.num_outputs).view(self.turns, -1)
        pieces = rows.split_with_sizes([size // self.turns for size in self.parts], dim=1)
        return [piece.flatten() for piece in pieces]


@dataclass(frozen=True, eq=False)
class InputShare:
    """A layer of which each tensor rank multiplies some inputs. Their results are added up."""

    linear: Linear
    targets: Sequence[LoraTarget]
    inputs: Tensor | None
    """Which of the layer's inputs each of this rank's is. None on the only rank."""

    def bind(self, context: ModelContext, *, accumulate: bool) -> RowKernel:
        """out (+)= the whole layer's result"""
        adapt = context.lora(self.targets, self.linear.num_inputs)

        def bind_share(accumulate: bool) -> RowKernel:
            return _bind(Projection(self.linear, accumulate=accumulate), adapt, context)

        return summed(context, bind_share, self.linear.num_outputs, accumulate=accumulate)


def _listed(indexes: Indexes) -> Tensor:
    return torch.arange(indexes.start, indexes.stop) if isinstance(indexes, slice) else indexes


def _bind(whole: Projection, adapt: RowKernel | None, context: ModelContext) -> RowKernel:
    if adapt:
        return _adapted(whole, adapt, context)
    return context.bind(whole if whole.norm or whole.gate or whole.accumulate else whole.linear)


def _adapted(whole: Projection, adapt: RowKernel, context: ModelContext) -> RowKernel:
    """An adapter reads the norm's result and changes the gate's input, so neither is fused."""
    linear, norm, gate = whole.linear, whole.norm, whole.gate
    assert not (gate and whole.accumulate)
    normalize = context.bind(norm) if norm else None
    multiply = context.bind(Projection(linear, accumulate=True) if whole.accumulate else linear)
    activate = context.bind(gate) if gate else None
    normed = context.buffer("lora input", linear.num_inputs) if norm else None
    product = context.buffer("lora result", linear.num_outputs) if gate else None

    def run(out: Tensor, x: Tensor, rows: Rows) -> None:
        inputs = x if normed is None else normed[: len(out)]
        result = out if product is None else product[: len(out)]
        if normalize:
            normalize(inputs, x, rows)
        multiply(result, inputs, rows)
        adapt(result, inputs, rows)
        if activate:
            activate(out, result, rows)

    return run
