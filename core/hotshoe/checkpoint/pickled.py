"""Weights in PyTorch's own .bin files."""

import re
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from torch import Tensor

from hotshoe.checkpoint.folder import Entry, FolderCheckpoint
from hotshoe.checkpoint.tensor_files import load_pickle, require_safe_torch
from hotshoe.spec import Source


class PickledCheckpoint(FolderCheckpoint):
    whole = "pytorch_model.bin"

    def __init__(self, source: Source) -> None:
        require_safe_torch(f"{self.whole} of {source.name}")  # Before it is downloaded.
        super().__init__(source)
        # One shard at a time, since its memory is released only as a whole.
        self._load = lru_cache(maxsize=1)(load_pickle)

    def read(self, entry: Entry) -> Tensor:
        return self._load(entry.path)[entry.name].detach().contiguous()

    def entries_of(self, path: Path) -> Iterator[Entry]:
        for name, tensor in self._load(path).items():
            yield Entry(name, path, tensor.dtype, tensor.numel())

    def files_without_an_index(self) -> list[str]:
        return [name for name in self.source.files if re.fullmatch(r"pytorch_model.*\.bin", name)]
