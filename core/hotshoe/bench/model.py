"""What a local model costs. Importing this loads no torch."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

from hotshoe.bench.limits import ModelCost
from hotshoe.bench.prompts import SMALL_VOCABULARY
from hotshoe.bench.storage import stored_matrices, with_matrices
from hotshoe.checkpoint import open_checkpoint
from hotshoe.config import DTYPES, KV_CACHE_DTYPES, EngineConfig, dtype_name
from hotshoe.host import Host, Plugins
from hotshoe.spec import Checkpoint, CheckpointNeed, Source, TokenizerSpec


@dataclass(frozen=True)
class LocalModel:
    vocab_size: int
    dtype: str
    cost: ModelCost | None
    file_bytes: int
    """Of every file that the checkpoint is read from."""
    tokenizer: TokenizerSpec


@dataclass(frozen=True)
class _WatchedSource:
    source: Source
    fetched: set[Path] = field(default_factory=set)

    def __getattr__(self, name: str) -> object:
        return getattr(self.source, name)

    def fetch(self, *files: str) -> list[Path]:
        paths = self.source.fetch(*files)
        self.fetched.update(paths)
        return paths


class _WatchingHost(Host):
    """Only a format knows which of a folder's files are the checkpoint's."""

    watched: _WatchedSource

    def checkpoint(self, need: CheckpointNeed, load_format: str = "auto") -> Checkpoint:
        self.watched = _WatchedSource(need.source)
        return super().checkpoint(CheckpointNeed(cast(Source, self.watched)), load_format)


def inspect_model(config: EngineConfig) -> LocalModel:
    import torch

    host = _WatchingHost(Plugins.discover(), config.force)
    checkpoint = open_checkpoint(host, config)
    forced_dtype = getattr(torch, DTYPES[config.dtype]) if config.dtype in DTYPES else None
    dtype = forced_dtype or checkpoint.dtype
    quantized_kv = KV_CACHE_DTYPES[config.kv_cache_dtype] is not None
    cost = ModelCost.from_config(checkpoint.config, 8 * dtype.itemsize, quantized_kv=quantized_kv)
    matrices = stored_matrices(checkpoint, forced_dtype)
    cost = cost and with_matrices(cost, matrices)
    file_bytes = sum(path.stat().st_size for path in host.watched.fetched)
    if cost and not forced_dtype and cost.weight_bytes > file_bytes:
        # A file may pack its scales more tightly than a layout can, and so could an engine.
        cost = cost.resized(file_bytes)
    return LocalModel(
        checkpoint.config.get("vocab_size", SMALL_VOCABULARY),
        dtype_name(dtype),
        cost,
        file_bytes,
        checkpoint.tokenizer,
    )
