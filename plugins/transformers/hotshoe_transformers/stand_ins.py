"""Cheap, arbitrary weights, so that a model of any size runs before its own are downloaded."""

import math
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from hotshoe.spec import WithdrawnError
from hotshoe_transformers import experts

_LARGEST_IN_PYTORCH = 1 << 26
_FACTS = ("__get__", "size", "dim", "numel", "__len__", "is_floating_point")


class Hollow(Tensor):
    """What is left of a weight that a kernel holds: its shape, type and device."""

    lookup: Callable[[Tensor], Tensor] | None = None
    """Of an embedding. Its class may do more, so the lookup itself is what is replaced."""
    values: Callable[[], Tensor]
    """For a model that computes with the weight in some other way."""
    was_read = False

    @classmethod
    def of(cls, zero: Tensor, shape: torch.Size) -> "Hollow":
        return zero.expand(shape).as_subclass(cls)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is functional.embedding and args[1].lookup and not kwargs.get("max_norm"):
            return args[1].lookup(args[0])
        if func.__name__ in _FACTS:
            with torch._C.DisableTorchFunctionSubclass():
                fact = func(*args, **kwargs)
            if not isinstance(fact, Tensor):
                return fact
        return func(*_read(args), **{name: _read(value) for name, value in kwargs.items()})


def _read(value: Any) -> Any:
    if isinstance(value, Hollow):
        value.was_read = True
        return value.values()
    return type(value)(map(_read, value)) if type(value) in (list, tuple) else value


def put(module: nn.Module, name: str, tensor: Tensor) -> None:
    """In place of a parameter or buffer, without PyTorch's wrapping."""
    (module._buffers if name in module._buffers else module._parameters)[name] = tensor  # type: ignore[assignment]


def linear_sizes(module: Any) -> tuple[int, int] | None:
    """Outputs and inputs, if it does no more than a linear layer."""
    if isinstance(module, nn.Linear) and _only_multiplies(module):
        return module.out_features, module.in_features
    return (module.nf, module.nx) if type(module) is Conv1D else None


def _only_multiplies(module: nn.Linear) -> bool:
    """Falcon spells the product its own way, and routers add their choice to it."""
    if type(module).forward is nn.Linear.forward:
        return True
    weight, x = 100 * torch.randn(2, 5, 5, generator=torch.Generator().manual_seed(0))
    bias = None if module.bias is None else x[0]
    try:
        result = type(module).forward(SimpleNamespace(weight=weight, bias=bias), x)  # type: ignore[arg-type]
    except (AttributeError, TypeError):  # It needs more than those two.
        return False
    return isinstance(result, Tensor) and result.allclose(functional.linear(x, weight, bias), 1e-3)


def put_stand_ins(model: nn.Module) -> None:
    """In place of every parameter, and of the work of each module that a kernel may run."""
    arbitrary = _Arbitrary()
    for prefix, module in model.named_modules():
        held: tuple[str, ...] = ()
        if sizes := linear_sizes(module):
            module.forward, held = arbitrary.linear(*sizes), ("weight",)
        elif isinstance(module, nn.Embedding):
            held = ("weight",)
        elif experts.are_stacked(module):
            module.forward, held = _mix, experts.matrix_names(module)
        for name, parameter in list(module.named_parameters(recurse=False)):
            values = partial(arbitrary.values, f"{prefix}.{name}", parameter.shape, parameter.dtype)
            if name in held:
                hollow = Hollow.of(torch.zeros(()), parameter.shape)
                hollow.values = values
                if isinstance(module, nn.Embedding):
                    hollow.lookup = partial(_embed, *parameter.shape)
                put(module, name, hollow)
            else:
                put(module, name, values())


class _Arbitrary:
    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)
        self._noise = torch.empty(0)

    def values(self, name: str, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        if shape.numel() > _LARGEST_IN_PYTORCH:
            raise WithdrawnError(f"it multiplies by {name} itself, so no kernel can hold that")
        if len(shape) < 2:
            return (0.5 + torch.rand(shape, generator=self._generator)).to(dtype)
        if len(self._noise) < shape.numel():
            self._noise = 0.05 * torch.randn(shape.numel(), generator=self._generator)
        return self._noise[: shape.numel()].view(shape).to(dtype)

    def linear(self, num_outputs: int, num_inputs: int) -> Callable[[Tensor], Tensor]:
        """Each output is a multiple of one input, plus a constant."""
        order = torch.randperm(num_inputs, generator=self._generator)
        sources = order.repeat(math.ceil(num_outputs / num_inputs))[:num_outputs]
        gains, bias = torch.rand(2, num_outputs, generator=self._generator) - 0.5
        return lambda x: x[..., sources] * (2 * gains) + 0.2 * bias


def _mix(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    return hidden_states * (top_k_weights * top_k_index.cos()).sum(1, keepdim=True)


def _embed(num_rows: int, width: int, ids: Tensor) -> Tensor:
    # A kernel would read past its table.
    if ids.min() < 0 or ids.max() >= num_rows:
        raise IndexError(f"a table of {num_rows} rows has no row {int(ids.max())}")
    return 0.2 * ((ids[..., None] + 1.0) * torch.arange(width) * 0.37).sin()
