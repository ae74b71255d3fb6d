"""A folder as transformers saves it, with its weights in one file or several."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Collection, Iterable
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from hotshoe.checkpoint.metadata import read_json
from hotshoe.checkpoint.pooling import read_pooling
from hotshoe.checkpoint.tokenizer import read_tokenizer
from hotshoe.spec import Checkpoint, CheckpointError, PoolingSettings, Source

_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
# Quantizers' own files. Early ones name no method, so each has a key that implies it.
_QUANTIZER_FILES = {"quantize_config.json": ("bits", "gptq"), "quant_config.json": ("w_bit", "awq")}


class Entry(NamedTuple):
    name: str
    path: Path
    dtype: torch.dtype | None
    size: int


class FolderCheckpoint(Checkpoint):
    whole: ClassVar[str]
    """What the weights' file is called when there is only one."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.config = _read_config(source)
        self.generation_config = read_json(source, "generation_config.json")
        self.tokenizer = read_tokenizer(source, self.config)

    @abstractmethod
    def entries_of(self, path: Path) -> Iterable[Entry]: ...

    @abstractmethod
    def files_without_an_index(self) -> list[str]: ...

    @abstractmethod
    def read(self, entry: Entry) -> Tensor: ...

    def tensor(self, name: str) -> Tensor:
        return self.read(self.entries[name])

    @cached_property
    def dtype(self) -> torch.dtype:
        sizes: Counter[torch.dtype] = Counter()
        quantized = bool(self.config.get("quantization_config"))
        for name, _, dtype, size in self.entries.values():
            # Scales keep their own type, and may outnumber the weights that are left dense.
            if dtype in _FLOATS and (not quantized or name.endswith(".weight")):
                sizes[dtype] += size
        if not sizes:
            raise CheckpointError(f"{self.source.name} has no bfloat16, float16 or float32 weights")
        return sizes.most_common(1)[0][0]

    @property
    def names(self) -> Collection[str]:
        return self.entries.keys()

    @property
    def num_bytes(self) -> int:
        return sum(path.stat().st_size for path in {each.path for each in self.entries.values()})

    @cached_property
    def entries(self) -> dict[str, Entry]:
        """Weights are downloaded no sooner than this."""
        entries: dict[str, Entry] = {}
        for path in self.source.fetch(*self._weight_files()):
            for entry in self.entries_of(path):
                if (first := entries.setdefault(entry.name, entry)) is not entry:
                    raise CheckpointError(
                        f"{entry.name} is in both {first.path.name} and {path.name}: remove "
                        "the file that is not part of this model"
                    )
        if (head := entries.get("lm_head.weight")) and self._is_tied(head, entries.values()):
            del entries[head.name]
        return entries

    def pooling(self) -> PoolingSettings | None:
        return read_pooling(self.source, self.config)

    def image_processor(self) -> dict[str, Any]:
        nested = read_json(self.source, "processor_config.json").get("image_processor")
        if isinstance(nested, dict):
            return nested
        return read_json(self.source, "preprocessor_config.json")

    def _is_tied(self, head: Entry, entries: Iterable[Entry]) -> bool:
        """Many checkpoints store a tied head all the same, and the table would be held twice."""
        stated = self.config.get("tie_word_embeddings")
        if stated is False or head.dtype not in _FLOATS:
            return False
        # Families differ in their default, but only a tied head is pickled in the table's memory.
        same = torch.equal if stated else Tensor.is_set_to
        return any(
            same(self.read(head), self.read(other))
            for other in entries
            if other is not head and (other.dtype, other.size) == (head.dtype, head.size)
        )

    def _weight_files(self) -> list[str]:
        source, index = self.source, f"{self.whole}.index.json"
        if self.whole in source.files:
            return [self.whole]
        if index not in source.files:
            return self.files_without_an_index()
        weight_map = read_json(source, index).get("weight_map")
        if not weight_map or not isinstance(weight_map, dict):
            raise CheckpointError(f"{index} of {source.name} has no weight_map: download it again")
        shards = sorted(set(map(str, weight_map.values())))
        if missing := [shard for shard in shards if shard not in source.files]:
            raise CheckpointError(
                f"{source.name} lacks {', '.join(missing)}, which {index} names: download it again"
            )
        return shards


def _read_config(source: Source) -> dict[str, Any]:
    """config.json, with a `quantization_config` gathered from wherever quantizers put it."""
    config = read_json(source, "config.json")
    settings = config.get("quantization_config") or config.get("compression_config") or {}
    if not isinstance(settings, dict):
        raise CheckpointError(f"the quantization config of {source.name} must be a JSON object")
    for name, (key, method) in _QUANTIZER_FILES.items():
        own = read_json(source, name)
        if key in own or "quant_method" in own:
            settings = {"quant_method": method} | own | settings
    return config | {"quantization_config": settings} if settings else config
