"""Gives a rehearsed model its weights: to kernels where they can, and else to PyTorch."""

import logging
import re
from collections.abc import Callable, Iterable, Set
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from hotshoe.spec import (
    INPUT_GROUP,
    Activate,
    Embedding,
    EmbeddingKernel,
    Gate,
    QuantizedWeight,
    Weight,
)
from hotshoe_transformers import experts
from hotshoe_transformers.exchange import Exchange, widened
from hotshoe_transformers.kernels import Function, Kernels, Layer
from hotshoe_transformers.likeness import Mlp
from hotshoe_transformers.plan import Plan
from hotshoe_transformers.split import Split
from hotshoe_transformers.stand_ins import Hollow, put
from hotshoe_transformers.stored import Stored

logger = logging.getLogger("hotshoe")

_NOTABLE_SHARE = 0.1

_Rows = slice | Tensor | None


class Loader:
    def __init__(
        self, plan: Plan, split: Split, stored: Stored, kernels: Kernels, exchange: Exchange
    ) -> None:
        self._plan, self._split, self._stored = plan, split, stored
        self._kernels, self._exchange, self._shard = kernels, exchange, exchange.shard
        self._tables: dict[str, tuple[EmbeddingKernel, slice | None]] = {}
        self._uploaded: dict[str, Tensor] = {}
        self._is_quantized = False

    def load(self, absent: Set[nn.Module]) -> None:
        """`absent` modules are other stages'."""
        plan, stored, kernels = self._plan, self._stored, self._kernels

        def present(modules: Iterable[Any]) -> list[Any]:
            return [module for module in modules if module not in absent]

        for module in absent:
            for attribute in (*module._parameters, *module._buffers):
                stored.leave(self._name(module, attribute))
        for module in present(plan.modules):
            vars(module).pop("forward", None)
            self._load_tensors(module)
        for module in present(plan.tables):
            table, own = self._table(module)
            lookup = kernels.lookup(table, module.embedding_dim)
            module.weight.lookup = self._exchange.lookup(lookup, own) if own else lookup
        for module in present(plan.norms):
            need = plan.norms[module].need(stored.tensor(self._name(module, "weight")))
            module.forward = kernels.function(kernels.bind(need), *[len(module.weight)] * 2)
        fused = {part for mlp in plan.mlps.values() for part in (*mlp.ups, mlp.down)}
        # The largest go first, while there is room for their stored copies too.
        for module in sorted(present(plan.linears), key=lambda each: -each.weight.numel()):
            if module not in fused:
                module.forward = self._tied(module) or self._untied(module)
        for module in present(plan.mlps):
            module.forward = self._mlp(plan.mlps[module])
        for module in present(plan.experts):
            name = plan.modules[module]
            module.forward = experts.bind(module, name, stored, kernels, self._exchange)
        self._warn_of_slow_weights()

    def _name(self, module: nn.Module, attribute: str) -> str:
        return f"{self._plan.modules[module]}.{attribute}".removeprefix(".")

    def _load_tensors(self, module: nn.Module) -> None:
        for attribute, stand_in in list(module._parameters.items()):
            if isinstance(stand_in, Hollow) and module in self._plan.held:
                put(module, attribute, Hollow.of(self._kernels.zero, stand_in.shape))
            elif stand_in is not None:
                put(module, attribute, self._parameter(self._name(module, attribute)))
        for attribute, buffer in list(module.named_buffers(recurse=False)):
            name = self._name(module, attribute)
            value = self._stored.tensor(name).to(buffer.dtype) if name in self._stored else buffer
            put(module, attribute, self._upload(value))

    def _parameter(self, name: str) -> Tensor:
        name = self._stored.source(name)
        if name not in self._uploaded:
            tensor = self._stored.tensor(name)
            if tensor.is_floating_point():
                precise = self._plan.names.model._keep_in_fp32_modules_strict or ()
                keep = any(re.search(pattern, name) for pattern in precise)
                tensor = tensor.to(torch.float32 if keep else self._kernels.dtype)
            self._uploaded[name] = self._upload(tensor)
        return self._uploaded[name]

    def _upload(self, tensor: Tensor) -> Tensor:
        return self._kernels.upload(tensor.flatten()).view(tensor.shape)

    def _table(self, module: Any) -> tuple[EmbeddingKernel, slice | None]:
        """With the rows that it has, unless it has them all."""
        name = self._stored.source(self._name(module, "weight"))
        if name not in self._tables:
            is_divided = module in self._split.gathered
            own = self._shard.share(module.num_embeddings) if is_divided else None
            self._tables[name] = self._kernels.bind(Embedding(self._matrix(module, own))), own
        return self._tables[name]

    def _whole(self, module: nn.Module) -> tuple[Weight, Callable[[Weight], Weight]]:
        """As it is stored, and what makes a part of it ready for a kernel."""
        name = self._name(module, "weight")
        whole, prepare = self._stored.matrix(name, transposed=isinstance(module, Conv1D))

        def noting_layout(part: Weight) -> Weight:
            weight = prepare(part)
            self._is_quantized |= isinstance(weight, QuantizedWeight)
            return weight

        return whole, noting_layout

    def _matrix(self, module: nn.Module, rows: _Rows) -> Weight:
        whole, prepare = self._whole(module)
        return prepare(whole if rows is None else whole.select_rows(rows))

    def _tied(self, module: Any) -> Function | None:
        name = self._stored.source(self._name(module, "weight"))
        if name not in self._tables:
            return None
        table, own = self._tables[name]
        width = own.stop - own.start if own else module.out_features
        project = self._kernels.function(table.project, module.in_features, width)
        if own:
            project = self._gathered(module, project, own)
        return project if module.bias is None else lambda x: project(x).add_(module.bias)

    def _untied(self, module: nn.Module) -> Function:
        split, width = self._split, self._plan.linears[module][0]
        if inputs := split.inputs.get(module):
            return self._summed(module, inputs)
        rows = self._shard.share(width) if module in split.gathered else split.outputs.get(module)
        project = self._kernels.function(*self._linear(module, rows=rows))
        if not rows:
            return project
        if module in split.gathered:
            return self._gathered(module, project, rows)
        return lambda x: widened(project(x), rows, width)

    def _gathered(self, module: nn.Module, project: Function, rows: slice) -> Function:
        is_head = module is self._plan.names.model.get_output_embeddings()
        join = self._exchange.gather_logits if is_head else self._exchange.sum
        width = self._plan.linears[module][0]
        return lambda x: join(widened(project(x), rows, width))

    def _summed(self, module: nn.Module, own: slice) -> Function:
        """A share may end within a group of a quantized matrix, so whole groups are taken."""
        (whole, prepare), total = self._whole(module), self._exchange.sum
        start = own.start - own.start % INPUT_GROUP
        end = min(own.stop + -own.stop % INPUT_GROUP, whole.shape[1])
        layer = self._last(module, prepare(whole.select_inputs(slice(start, end))))
        project, places = self._kernels.function(*layer), slice(own.start - start, own.stop - start)
        return lambda x: total(project(widened(x[..., own], places, layer.num_inputs)))

    def _mlp(self, mlp: Mlp) -> Function:
        (down, prepare), total = self._whole(mlp.down), self._exchange.sum
        rows = None
        if self._shard.tensor_size > 1:
            inner, columns = down.shape[1], self._shard.share(down.shape[1])
            # One layer may hold both halves of a gate.
            halves = torch.arange(self._plan.linears[mlp.ups[0]][0]).view(-1, inner)
            rows, down = halves[:, down.inputs_of(columns)].flatten(), down.select_columns(columns)
        up = self._linear(*mlp.ups, gate=mlp.activation, rows=rows)
        run = self._kernels.mlp(up, self._last(mlp.down, prepare(down)))
        return lambda x: total(run(x))

    def _last(self, module: Any, weight: Weight) -> Layer:
        """A layer whose results are added up, so that only one rank adds its bias."""
        has_bias = module.bias is not None and self._shard.tensor_rank == 0
        return self._kernels.linear([weight], self._bias(module) if has_bias else None)

    def _linear(
        self, *modules: Any, gate: Gate | Activate | None = None, rows: _Rows = None
    ) -> Layer:
        bias = None
        if any(module.bias is not None for module in modules):
            biases = map(self._bias, modules)
            bias = torch.cat([each if rows is None else each[rows] for each in biases])
        return self._kernels.linear([self._matrix(module, rows) for module in modules], bias, gate)

    def _bias(self, module: Any) -> Tensor:
        if module.bias is None:
            return torch.zeros(module.out_features)
        return self._stored.tensor(self._name(module, "bias"))

    def _warn_of_slow_weights(self) -> None:
        sizes = {name: shape.numel() for name, shape in self._plan.names.shapes.items()}
        unquantized = self._stored.unquantizable if self._is_quantized else []
        for names, fate in (
            (self._uploaded, "run in plain PyTorch, unquantized: no kernel can hold them"),
            (unquantized, "stay unquantized, as they are stored stacked or need rearranging"),
        ):
            share = sum(sizes[name] for name in names) / sum(sizes.values())
            if share > _NOTABLE_SHARE:
                example = max(names, key=sizes.__getitem__)
                logger.warning("%.0f%% of the weights, such as %s, %s", 100 * share, example, fate)
