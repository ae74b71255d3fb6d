"""Adapters in host memory. They are read on a thread of their own, while steps go on."""

from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor

from hotshoe.adapters.files import naming_adapter
from hotshoe.engine.lora.layout import Layout, Packed
from hotshoe.engine.lora.reading import read_updates
from hotshoe.errors import CheckpointError, ConfigError
from hotshoe.messages import Adapter
from hotshoe.spec import host_memory

_SHARE_OF_MEMORY = 0.1


class NoStore:
    """Of an engine without LoRA."""

    def fetch(self, adapter: Adapter) -> Future[Packed]:
        raise ConfigError("this engine has no room for LoRA adapters: pass enable_lora=True")

    def forget(self, digest: str) -> None: ...

    def close(self) -> None: ...


class Store:
    """Those used least recently are let go, and read again when they are next wanted."""

    def __init__(self, layout: Layout, max_count: int | None) -> None:
        self._layout = layout
        self._max_count = max_count
        self._max_bytes = _SHARE_OF_MEMORY * host_memory().total
        self._reader = ThreadPoolExecutor(1, "hotshoe-lora")
        self._loads: OrderedDict[str, Future[Packed]] = OrderedDict()

    def fetch(self, adapter: Adapter) -> Future[Packed]:
        load = self._loads.pop(adapter.digest, None)
        if not load or (load.done() and load.exception()):
            self._make_room()
            load = self._reader.submit(self._read, adapter)
        self._loads[adapter.digest] = load
        return load

    def forget(self, digest: str) -> None:
        self._loads.pop(digest, None)

    def close(self) -> None:
        self._reader.shutdown(wait=False, cancel_futures=True)

    def _read(self, adapter: Adapter) -> Packed:
        with naming_adapter(adapter.name):
            if adapter.rank > self._layout.max_rank:
                raise CheckpointError(
                    f"its rank is {adapter.rank}, and max_lora_rank is {self._layout.max_rank}: "
                    "raise that"
                )
            return self._layout.pack_for_all(read_updates(adapter, self._layout.base))

    def _make_room(self) -> None:
        count, num_bytes = 1, 0
        for digest, load in reversed(list(self._loads.items())):
            if load.done() and load.exception():
                del self._loads[digest]
            elif load.done():
                count, num_bytes = count + 1, num_bytes + load.result().num_bytes
                if count > self._max_count if self._max_count else num_bytes > self._max_bytes:
                    del self._loads[digest]
