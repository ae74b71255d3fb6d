"""A mixture of experts: rows are sorted by expert, and one launch multiplies every group."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, chain

import torch
from torch import Tensor

from hotshoe.spec import Experts, Gate, IntegerWeight, Linear, Projection, Rows, Weight
from hotshoe_triton.backend import Backend, ceil_div, power_of_two, strided
from hotshoe_triton.kernels.experts import choose, mix, spread
from hotshoe_triton.kernels.projection import STACK_UNIT
from hotshoe_triton.ops import rowwise
from hotshoe_triton.ops.linear import Product
from hotshoe_triton.ops.matrices import Matrix, signature, upload_matrix
from hotshoe_triton.ops.rowwise import BLOCK

_UNIT: int = STACK_UNIT.value
_WARP = 32


def objection(need: Experts) -> str | None:
    for weights in zip(*need.experts, strict=True):
        if len(set(map(_layout, weights))) > 1:
            return "takes only experts that have the same layouts as each other"
    return None


class GroupedExperts:
    def __init__(self, need: Experts, backend: Backend) -> None:
        self._backend = backend
        self._num_experts, self._num_active = len(need.experts), need.num_active
        self._inner_width = need.inner_width
        self._renormalize, self._accumulate = need.renormalize, need.accumulate
        num_counts = power_of_two(max(self._num_experts, _WARP))
        self._counts = backend.gpu.allocate((num_counts,), torch.int32)
        self._endless = backend.gpu.upload(torch.tensor([2**31 - 1], dtype=torch.int32))
        gates, ups, downs = zip(*need.experts, strict=True)
        stack, gate = partial(_Stack, backend, self._counts), Gate(need.activation)
        if all(signature(first) == signature(up) for first, up in zip(gates, ups, strict=True)):
            self._expand = [stack([gates, ups], gate)]
        else:
            self._expand = [stack([gates]), stack([ups])]
        self._gate = rowwise.gate(gate, backend)
        self._contract = stack([downs])

    def __call__(self, out: Tensor, x: Tensor, scores: Tensor, rows: Rows) -> None:
        if not rows.extent:
            return
        try:
            self._launch(out, x, scores, rows)
        except BaseException:
            # After Ctrl-C, say. Counts that are left would send the next step's pairs astray.
            self._counts.zero_()
            raise

    def _launch(self, out: Tensor, x: Tensor, scores: Tensor, rows: Rows) -> None:
        backend, extent = self._backend, rows.extent
        num_active, inner_width = self._num_active, self._inner_width
        num_pairs, most_pairs, width = extent * num_active, len(x) * num_active, x.shape[1]

        def take(name: str, width: int, dtype: torch.dtype = x.dtype) -> Tensor:
            area = backend.gpu.scratch.take(f"expert {name}", most_pairs * width, dtype)
            return area[: most_pairs * width].view(most_pairs, width)

        choices, tickets, places = (take(f"index {i}", 1, torch.int32) for i in range(3))
        shares = take("shares", 1, torch.float32)
        launch: Callable[..., None] = partial(
            backend.launch,
            count=rows.device,
            counts=self._counts,
            ACTIVE=num_active,
            EXPERTS=len(self._counts),
        )

        def sort(into: Tensor, source: Tensor, orders: Tensor | None, is_sorted: bool) -> Tensor:
            launch(
                spread,
                (num_pairs, ceil_div(into.shape[1], BLOCK)),
                **strided(out=into, x=source),
                choices=choices,
                tickets=tickets,
                width=into.shape[1],
                places=places,
                orders=orders,
                SORTED=is_sorted,
                BLOCK=BLOCK,
            )
            return into

        launch(
            choose,
            (extent,),
            **strided(scores=scores),
            choices=choices,
            tickets=tickets,
            num_experts=self._num_experts,
            shares=shares,
            RENORMALIZE=self._renormalize,
            num_warps=1,
        )
        # The sorted inputs are done with before the results take their place.
        outer, inner = take("outer", width), take("inner", len(self._expand) * inner_width)
        for index, stack in enumerate(self._expand):
            inputs = sort(outer, x, stack.orders, False)
            stack(inner[:, index * inner_width :], inputs, extent, num_active)
        if len(self._expand) > 1:
            # Pairs past the live ones are gated too, and nothing reads them.
            self._gate(inner[:, :inner_width], inner, Rows(rows.host, self._endless, num_pairs))
        if self._contract.orders is not None:
            inner = sort(take("reordered", inner_width), inner, self._contract.orders, True)
        self._contract(outer, inner, extent, num_active)
        launch(
            mix,
            (extent, ceil_div(width, BLOCK)),
            **strided(out=out, results=outer),
            width=width,
            places=places,
            shares=shares,
            ACCUMULATE=self._accumulate,
            BLOCK=BLOCK,
        )


class _Stack:
    """The same linear layer of every expert."""

    def __init__(
        self,
        backend: Backend,
        counts: Tensor,
        parts: Sequence[Sequence[Weight]],
        gate: Gate | None = None,
    ) -> None:
        experts = list(zip(*parts, strict=True))
        self._counts, self._num_experts = counts, len(experts)
        matrix, self._units = _upload_stack(experts, backend, gate is not None)
        self._product = Product(Projection(Linear(experts[0]), gate=gate), backend, matrix)
        self.orders = None
        orders = [each.order if isinstance(each, IntegerWeight) else None for each in parts[0]]
        if any(order is not None for order in orders):
            plain = torch.arange(matrix.num_inputs, dtype=torch.int32)
            table = torch.stack([plain if order is None else order for order in orders])
            self.orders = backend.gpu.upload(table)

    def __call__(self, out: Tensor, x: Tensor, num_rows: int, num_active: int) -> None:
        num_pairs = num_rows * num_active
        num_groups = min(num_pairs, self._num_experts)
        # A group that outgrows its tile reads its weights again, so tiles are above the mean.
        tile = self._product.tile_for(min(num_rows, ceil_div(3 * num_pairs, 2 * num_groups)))
        num_row_tiles = num_groups + (num_pairs - num_groups) // tile.rows
        stacking = {"stack_units": self._units, "EXPERTS": len(self._counts)}
        self._product.launch(out, x, self._counts, tile, num_row_tiles, stacking)


def _upload_stack(
    experts: Sequence[Sequence[Weight]], backend: Backend, gated: bool
) -> tuple[Matrix, int]:
    """The first expert's matrix, and the units from each of its tensors to the next expert's."""
    # One expert at a time is in host memory.
    packed = (upload_matrix(each, backend, gated=gated, on_host=True) for each in experts)
    first = next(packed)
    sizes = {
        name: value.nbytes for name, value in first.arguments.items() if isinstance(value, Tensor)
    }
    *starts, units = accumulate((ceil_div(size, _UNIT) for size in sizes.values()), initial=0)
    stack = backend.gpu.allocate((len(experts), units * _UNIT), torch.uint8)
    columns = {
        name: stack[:, start * _UNIT : start * _UNIT + size]
        for (name, size), start in zip(sizes.items(), starts, strict=True)
    }
    for index, matrix in enumerate(chain([first], packed)):
        for name, column in columns.items():
            source = matrix.arguments[name].flatten().view(torch.uint8)
            backend.gpu.copy_to_device(column[index], source)
    views = {name: column[0].view(first.arguments[name].dtype) for name, column in columns.items()}
    return Matrix(first.num_inputs, None, first.arguments | views), units


def _layout(weight: Weight) -> Hashable:
    """Each expert may have an order of columns of its own."""
    return signature(replace(weight, order=None) if isinstance(weight, IntegerWeight) else weight)
