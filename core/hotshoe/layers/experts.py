"""An MLP of many experts, of which a router picks a few for each token."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from hotshoe.layers.config import unusable
from hotshoe.layers.linear import StoredLinear
from hotshoe.layers.norms import StoredNorm
from hotshoe.layers.sharing import summed
from hotshoe.spec import (
    Activation,
    Expert,
    Experts,
    ModelContext,
    RowKernel,
    Rows,
    Scale,
    Weight,
    Weights,
)

_Named = tuple[str, Weight]


@dataclass(frozen=True, kw_only=True)
class SparseMlp:
    name: str
    """Of the module that holds the router, `gate`, and the `experts`."""
    width: int
    inner_width: int
    num_experts: int
    num_active: int
    activation: Activation
    renormalize: bool
    parts: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    """The names of an expert's matrices, where each expert is stored by itself."""

    def __post_init__(self) -> None:
        if self.num_active > self.num_experts:
            raise unusable(f"each token takes {self.num_active} of only {self.num_experts} experts")

    def bind(
        self, context: ModelContext, *, norm: StoredNorm | None, accumulate: bool
    ) -> RowKernel:
        # The experts read a copy of `x` even without a norm, which lets `out` be `x`.
        normalize = context.bind(norm.load(context.weights) if norm else Scale(1))
        route = StoredLinear({f"{self.name}.gate": self.num_experts}, self.width).bind(context)
        experts = tuple(_share(each, context) for each in self._stored(context.weights))
        buffers = context.buffer("routed", self.width), context.buffer("scores", self.num_experts)

        def bind_share(accumulate: bool) -> RowKernel:
            mix = context.bind(
                Experts(experts, self.num_active, self.activation, self.renormalize, accumulate)
            )

            def run(out: Tensor, x: Tensor, rows: Rows) -> None:
                normed, scores = (buffer[: len(out)] for buffer in buffers)
                normalize(normed, x, rows)
                route(scores, normed, rows)
                mix(out, normed, scores, rows)

            return run

        return summed(context, bind_share, self.width, accumulate=accumulate)

    def _stored(self, weights: Weights) -> Iterator[Sequence[_Named]]:
        """Each expert's gate, up and down."""
        name, count, inner = f"{self.name}.experts", self.num_experts, self.inner_width
        shapes = (inner, self.width), (inner, self.width), (self.width, inner)

        def stack(part: str, shape: tuple[int, int]) -> list[_Named]:
            matrices = weights.stored_matrices(f"{name}.{part}", count, *shape)
            return [(f"{name}.{part}", matrix) for matrix in matrices]

        if f"{name}.down_proj" not in weights:
            for index in range(count):
                names = (f"{name}.{index}.{part}.weight" for part in self.parts)
                yield [
                    (each, weights.stored_matrix(each, *shape))
                    for each, shape in zip(names, shapes, strict=True)
                ]
            return
        if f"{name}.gate_proj" in weights:
            gates, ups = stack("gate_proj", shapes[0]), stack("up_proj", shapes[1])
        else:
            fused = stack("gate_up_proj", (2 * inner, self.width))
            gates, ups = (
                [(each, matrix.select_rows(rows)) for each, matrix in fused]
                for rows in (slice(inner), slice(inner, None))
            )
        yield from zip(gates, ups, stack("down_proj", shapes[2]), strict=True)


def _share(expert: Sequence[_Named], context: ModelContext) -> Expert:
    """Each tensor rank has a part of every expert, so their loads are even whatever is chosen."""
    names, (gate, up, down) = [name for name, _ in expert], (matrix for _, matrix in expert)
    if context.shard.tensor_size > 1:
        columns = context.shard.share(down.shape[1])
        rows = down.inputs_of(columns)
        gate, up, down = gate.select_rows(rows), up.select_rows(rows), down.select_columns(columns)
    return Expert(*map(context.weights.prepare, names, (gate, up, down)))
