"""A stack of transformer layers, which add their results to the hidden state in place."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cache, partial

from torch import Tensor

from hotshoe.layers.attention import SelfAttention
from hotshoe.layers.linear import StoredLinear
from hotshoe.layers.mlp import Mlp
from hotshoe.layers.norms import StoredNorm
from hotshoe.layers.residual import Residual
from hotshoe.layers.sharing import leave
from hotshoe.spec import Gather, ModelContext, RowKernel, Rows, Step


@dataclass(frozen=True)
class Layer:
    attention: SelfAttention
    attention_residual: Residual
    mlp: Mlp
    mlp_residual: Residual
    _: KW_ONLY
    parallel: bool = False
    """The MLP reads the hidden state that attention did, not attention's result."""

    def bind_rest(self, context: ModelContext) -> RowKernel:
        """All that follows attention itself. The kernel takes the hidden state and its result."""
        width = self.attention.output.num_outputs
        bind_output = partial(self.attention.bind_output, context)
        add_attended = self.attention_residual.bind(context, width, bind_output)
        bind_mlp = partial(self.mlp.bind, context, norm=self.mlp_residual.before)
        add_mlp = self.mlp_residual.bind(context, width, bind_mlp)

        def run(hidden: Tensor, attended: Tensor, rows: Rows) -> None:
            branches = [(add_attended, attended), (add_mlp, hidden)]
            for add, x in reversed(branches) if self.parallel else branches:
                add(hidden, x, rows)

        return run


@dataclass(frozen=True)
class Trunk:
    layers: Sequence[Layer]
    norm: StoredNorm | None
    projection: StoredLinear | None = None

    @property
    def width(self) -> int:
        """Of the hidden state."""
        return self.layers[0].attention.output.num_outputs

    def bind_early_stage(
        self, context: ModelContext, num_positions: int
    ) -> Callable[[Tensor, Step], None]:
        """For any stage but the last: run its layers, and send the hidden state on."""
        layers = self._bind_layers(context, num_positions)
        leave([self.norm, self.projection], context.weights)

        def run(hidden: Tensor, step: Step) -> None:
            for attend, finish in layers:
                finish(hidden, attend(hidden, step), step.tokens)
            context.collectives.send(hidden, step.tokens)

        return run

    def bind(
        self, context: ModelContext, num_positions: int
    ) -> Callable[[Tensor, Step, int], Tensor]:
        """`run(hidden, step, max_outputs)` gives the last state of each of the step's outputs."""
        layers, last = self._bind_layers(context, num_positions), self.layers[-1].attention
        gather = context.bind(Gather())
        output_hidden = context.buffer("output_hidden", self.width)
        output_attended = context.buffer("output_attended", last.attended_width)
        endings: list[tuple[RowKernel, Tensor]] = []
        if self.norm:
            normed = context.buffer("hidden", self.width)
            endings.append((context.bind(self.norm.load(context.weights)), normed))
        if self.projection:
            projected = context.buffer("embedded", self.projection.num_outputs)
            endings.append((self.projection.bind(context), projected))

        def run(hidden: Tensor, step: Step, max_outputs: int) -> Tensor:
            for attend, finish in layers[:-1]:
                finish(hidden, attend(hidden, step), step.tokens)
            # Past the last attention, tokens no longer affect each other.
            attend, finish = layers[-1]
            state, attended = output_hidden[:max_outputs], output_attended[:max_outputs]
            gather(attended, attend(hidden, step), step.output_rows, step.outputs)
            gather(state, hidden, step.output_rows, step.outputs)
            finish(state, attended, step.outputs)
            for kernel, result in endings:
                kernel(result[:max_outputs], state, step.outputs)
                state = result[:max_outputs]
            return state

        return run

    def _bind_layers(
        self, context: ModelContext, num_positions: int
    ) -> list[tuple[Callable[[Tensor, Step], Tensor], RowKernel]]:
        """For each of this stage's: attention, and all that follows it."""
        rotary = cache(lambda rope: rope.bind(context, num_positions))
        own, layers = context.shard.layers(len(self.layers)), []
        leave([self.layers[: own.start], self.layers[own.stop :]], context.weights)
        for layer in self.layers[own.start : own.stop]:
            attention, norm = layer.attention, layer.attention_residual.before
            rotate = rotary(attention.rope) if attention.rope else None
            attend = attention.bind(context, num_positions, norm, rotate)
            layers.append((attend, layer.bind_rest(context)))
        return layers
