"""Weights in safetensors files."""

import math
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from hotshoe.checkpoint.folder import Entry, FolderCheckpoint
from hotshoe.checkpoint.tensor_files import open_safetensors

_FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


class SafetensorsCheckpoint(FolderCheckpoint):
    whole = "model.safetensors"

    def read(self, entry: Entry) -> Tensor:
        # A mapping of its own for each tensor, so that its pages leave this process with it.
        with open_safetensors(entry.path) as file:
            tensor: Tensor = file.get_tensor(entry.name)
        return tensor

    def entries_of(self, path: Path) -> Iterator[Entry]:
        with open_safetensors(path) as file:
            for name in file.keys():  # noqa: SIM118
                part = file.get_slice(name)
                yield Entry(name, path, _FLOATS.get(part.get_dtype()), math.prod(part.get_shape()))

    def files_without_an_index(self) -> list[str]:
        files = self.source.files
        return [name for name in files if name.endswith(".safetensors") and "/" not in name]
