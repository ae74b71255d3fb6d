"""Blocks as files, so that a prefix outlives the process."""

import hashlib
import logging
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from humanize import naturalsize

from hotshoe.spec import CacheTier, ConfigError, TierLoad, TierNeed
from hotshoe.tiers.folder import MAGIC, Folder, file_bytes
from hotshoe.tiers.reading import Readers
from hotshoe.tiers.slab import Slab
from hotshoe.tiers.writing import Writer

logger = logging.getLogger("hotshoe")

_NUM_READERS = 4
# A slab is small enough for a processor's cache, and yet makes each copy worth its call.
_COPY_BYTES = 2 << 20
_MOST_SLOTS = 16
_CLOSE_SECONDS = 10


class DiskTier(CacheTier):
    def __init__(self, need: TierNeed, path: Path) -> None:
        if (need.folder_bytes or float("inf")) < file_bytes(need.block_bytes):
            raise ConfigError(
                f"kv_cache_dir_size is {need.folder_bytes} bytes, and one block of this model "
                f"takes {file_bytes(need.block_bytes)}: raise it, as in --kv-cache-dir-size 16G"
            )
        self._folder = Folder(path, need.folder_bytes)
        self._identity = MAGIC + need.identity()
        num_slots = min(max(_COPY_BYTES // need.caches[0][0].nbytes, 1), _MOST_SLOTS)
        self._writer = Writer(self._folder, Slab(need, num_slots), self._name_of)
        self._readers = Readers(self._folder, [Slab(need, num_slots) for _ in range(_NUM_READERS)])
        self._threads = [self._writer.thread, *self._readers.threads]
        for thread in self._threads:
            thread.start()
        most = naturalsize(self._folder.most_bytes, binary=True)
        logger.info("KV cache on disk: up to %s in %s", most, path)

    def holds(self, key: bytes) -> bool:
        return self._folder.holds(self._name_of(key))

    def load(self, keys: Sequence[bytes], blocks: Sequence[int]) -> TierLoad:
        return self._readers.start([self._name_of(key) for key in keys], blocks)

    def keep(self, blocks: Mapping[bytes, int]) -> None:
        self._writer.add(blocks)

    def evict(self, blocks: Mapping[bytes, int]) -> None:
        self._writer.drop(blocks)

    def reset(self) -> None:
        self._writer.drop_all()

    def close(self) -> None:
        self._readers.finish()
        self._writer.finish()
        # The garbage collector may close an engine from any thread.
        if threading.current_thread() in self._threads:
            return
        deadline = time.monotonic() + _CLOSE_SECONDS
        for thread in self._threads:
            thread.join(deadline - time.monotonic())
        self._writer.drop_all()
        if not any(thread.is_alive() for thread in self._threads):
            self._folder.close()

    def _name_of(self, key: bytes) -> str:
        return hashlib.sha256(self._identity + key).hexdigest()
