"""The checkpoint's tensors, by the names that the model has for them."""

import glob
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from hotshoe.spec import CheckpointError, DenseWeight, Weight, Weights

_ONCE_STORED = (r"rotary_emb\.inv_freq", r"(^|\.)position_ids$")


@dataclass
class _Conversion:
    """Stored tensors that transformers joins, splits or rearranges."""

    converter: Any
    sources: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """The stored names that match each of the converter's patterns."""

    @property
    def stacks_experts(self) -> bool:
        steps = [(type(op), getattr(op, "dim", None)) for op in self.converter.operations]
        return steps in ([(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)])


class Names:
    """What is known of a model's tensors before stand-ins take their places."""

    def __init__(self, model: Any) -> None:
        self.model = model
        state = model.state_dict(keep_vars=True)
        self.get_parameter = state.__getitem__
        """With this and `config`, it serves transformers' converters as the model."""
        self.config = model.config
        self.shapes: dict[str, torch.Size] = {name: value.shape for name, value in state.items()}
        sharing = defaultdict(list)
        for name, value in state.items():
            sharing[id(value)].append(name)
        self.tied: dict[str, list[str]] = {name: each for each in sharing.values() for name in each}


class Stored:
    def __init__(self, names: Names, weights: Weights, dtype: torch.dtype) -> None:
        self._names, self._weights, self._dtype = names, weights, dtype
        self._renamed: dict[str, str] = {}
        self._conversions: dict[str, _Conversion] = {}
        self._converted: dict[str, Tensor] = {}
        self.unquantizable: list[str] = []
        """Matrices that had to be read as plain tensors."""
        self._sort_names()

    def __contains__(self, name: str) -> bool:
        return name in self._renamed or name in self._conversions

    def source(self, name: str) -> str:
        """`name`, or the one that it is tied to and that is stored in its place."""
        return next((each for each in (name, *self._names.tied[name]) if each in self), name)

    def tensor(self, name: str) -> Tensor:
        name = self.source(name)
        if name in self._conversions:
            if name not in self._converted:
                self._converted |= self._convert(name)
            tensor = self._converted.pop(name)
        else:
            tensor = self._weights.tensor(self._renamed.get(name, name))
        if tensor.shape != (shape := self._names.shapes[name]):
            raise CheckpointError(
                f"{name} has shape {list(tensor.shape)}, but the config calls for {list(shape)}"
            )
        if tensor.ndim > 1 and tensor.element_size() == 1 and tensor.dtype != torch.bool:
            raise CheckpointError(f"{name} is stored as {tensor.dtype}, in no known quantization")
        return tensor

    def leave(self, name: str) -> None:
        """Account for a tensor that another rank loads."""
        conversion = self._conversions.get(name)
        sources = chain(*conversion.sources.values()) if conversion else [self._renamed.get(name)]
        for source in filter(None, sources):
            self._weights.leave(source)

    def matrix(
        self, name: str, *, transposed: bool = False
    ) -> tuple[Weight, Callable[[Weight], Weight]]:
        """As it is stored, and what makes a part of it ready for a kernel."""
        name = self.source(name)
        if name in self._conversions:
            self.unquantizable.append(name)
            return self._dense(self.tensor(name), transposed), lambda part: part
        shape = self._names.shapes[name][:: -1 if transposed else 1]
        stored = self._renamed.get(name, name)
        whole = self._weights.stored_matrix(stored, *shape, transposed=transposed)
        return whole, partial(self._weights.prepare, stored)

    def experts(
        self, name: str, wanted: Sequence[int], *, transposed: bool
    ) -> Iterator[tuple[Weight, ...]]:
        """For each wanted expert, the matrices whose rows make up its part of a stack."""
        conversion = self._conversions.get(name)
        if not conversion or not conversion.stacks_experts or transposed:
            self.unquantizable.append(name)
            stack = self.tensor(name)
            yield from ((self._dense(stack[index], transposed),) for index in wanted)
            return
        count, num_outputs, num_inputs = self._names.shapes[name]
        parts = [conversion.sources[pattern] for pattern in conversion.converter.source_patterns]
        if any(len(part) != count for part in parts):
            raise CheckpointError(f"the checkpoint does not have the {count} experts of {name}")
        self.leave(name)
        for index in wanted:
            size = num_outputs // len(parts)
            yield tuple(self._weights.matrix(part[index], size, num_inputs) for part in parts)

    def _dense(self, matrix: Tensor, transposed: bool) -> Weight:
        return DenseWeight((matrix.T if transposed else matrix).to(self._dtype).contiguous())

    def _convert(self, name: str) -> dict[str, Tensor]:
        conversion = self._conversions[name]
        converter = deepcopy(conversion.converter)
        first = next(key for key, other in self._conversions.items() if other is conversion)
        for pattern, sources in conversion.sources.items():
            for source in sources:
                converter.add_tensor(first, source, pattern, partial(self._weights.tensor, source))
        results = converter.convert(first, model=self._names, config=self._names.config)
        return {
            key: value[0] if isinstance(value, list) else value for key, value in results.items()
        }

    def _sort_names(self) -> None:
        model, shapes = self._names.model, self._names.shapes
        transforms = get_model_conversion_mapping(model)
        renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        converters = [each for each in transforms if isinstance(each, WeightConverter)]
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
        needless = [*_ONCE_STORED, *(model._keys_to_ignore_on_load_unexpected or ())]
        # Quantized checkpoints have biases that they do not list.
        unlisted = {name for name in shapes if name.endswith(".bias") and name in self._weights}
        for stored in sorted({*self._weights.names, *unlisted}, key=dot_natural_key):
            name, pattern = rename_source_key(
                stored, renamings, converters, model.base_model_prefix, shapes
            )
            if name not in shapes and stored in shapes:
                name, pattern = stored, None
            if name not in shapes:
                if any(re.search(each, name) for each in needless):
                    self._weights.ignore(glob.escape(stored))
            elif pattern is None:
                self._renamed[name] = stored
            else:
                conversion = self._conversions.setdefault(name, _Conversion(by_pattern[pattern]))
                conversion.sources[pattern].append(stored)
                first, *others = conversion.converter.target_patterns
                self._conversions |= {name.replace(first, other): conversion for other in others}
