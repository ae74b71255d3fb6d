"""Checkpoint formats: stored files to a config, a tokenizer and weights."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from hotshoe.spec.offers import Need
from hotshoe.spec.weights import DenseWeight, Weight

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from hotshoe.spec.pooling import PoolingSettings


class Source(Protocol):
    """The files of a model, in a folder or on the hub."""

    @property
    def name(self) -> str:
        """As the user gave it, without the tag."""

    @property
    def files(self) -> Sequence[str]:
        """Relative names. When the user named one file, those of its folder."""

    @property
    def file(self) -> str | None:
        """The one of `files` that the user named, if any."""

    @property
    def tag(self) -> str | None:
        """What follows the colon in `owner/name:Q4_K_M`. A format that has no tags refuses one."""

    def files_of_kind(self, suffix: str, magic: bytes) -> list[str]:
        """Those that end in `suffix` or, if local, start with `magic`. At most `file`, if named."""

    def fetch(self, *files: str) -> list[Path]:
        """Local paths of `files`, downloaded if need be."""


@dataclass(frozen=True)
class TokenizerSpec:
    definition: str
    """A `tokenizers` tokenizer, as JSON."""
    chat_template: str | None = None
    special_tokens: dict[str, str] = field(default_factory=dict)
    """The template's variables, such as `bos_token`."""
    tool_use_template: str | None = None
    """Takes the place of `chat_template` in a chat that has tools."""


class Checkpoint(ABC):
    """Whatever the format, keys and tensor names are those that transformers uses."""

    config: Mapping[str, Any]
    generation_config: Mapping[str, Any]
    tokenizer: TokenizerSpec
    quantization: str | None = None
    """The `--quantization` name of what `weight` already decodes."""

    @property
    @abstractmethod
    def dtype(self) -> torch.dtype:
        """The type that runs the stored weights without loss."""

    @property
    @abstractmethod
    def names(self) -> Collection[str]:
        """Every stored tensor. Loading fails unless the model accounts for each."""

    @property
    def num_bytes(self) -> int:
        """Of the stored tensors, or 0 if that is not known."""
        return 0

    @abstractmethod
    def tensor(self, name: str) -> Tensor:
        """A host tensor, whose memory is released with it."""

    def pooling(self) -> PoolingSettings | None:
        """None unless it was saved as an embedding model or a cross-encoder."""
        return None

    def image_processor(self) -> Mapping[str, Any]:
        """The config of a model's image processor. Empty if there is none."""
        return {}

    def weight(self, name: str) -> Weight:
        """A matrix, in the layout nearest to how it is stored."""
        return DenseWeight(self.tensor(name))

    def transposed_weight(self, name: str) -> Weight:
        """[outputs, inputs], of a matrix that transformers keeps as [inputs, outputs]."""
        return DenseWeight(self.tensor(name).transpose(0, -1))

    def stacked_weights(self, name: str) -> Sequence[Weight]:
        """The matrices of a tensor that is [experts, outputs, inputs]."""
        stack = self.tensor(name)
        return [DenseWeight(matrix) for matrix in stack] if stack.ndim and stack.numel() else []

    @property
    def unprepared(self) -> Checkpoint:
        """The same matrices before costly work, such as repacking or quantizing, for `prepare`."""
        return self

    def prepare(self, name: str, part: Weight) -> Weight:
        """Do that work on as much of an `unprepared` matrix as a rank keeps."""
        return part


@dataclass(frozen=True)
class CheckpointNeed(Need[Checkpoint]):
    name = "format"
    source: Source

    def describe(self) -> str:
        return self.source.name


@dataclass(frozen=True)
class QuantizationNeed(Need[Checkpoint]):
    """Asked when the config has a `quantization_config`, or the user names a method.

    An offer builds a checkpoint over this one, in which a layer's stored tensors are one name,
    `<layer>.weight`, whose `weight` is in a quantized layout.
    """

    name = "quantization"
    checkpoint: Checkpoint
    requested: str | None
    """From `--quantization`: a method to apply at load, or the one that is stored."""

    @property
    def stored(self) -> Mapping[str, Any]:
        """Empty when the weights are not stored quantized."""
        return self.checkpoint.config.get("quantization_config") or {}

    def describe(self) -> str:
        return str(self.requested or self.stored.get("quant_method"))
