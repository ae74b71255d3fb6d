"""The adapters that a server has, by name, and the routes that change them."""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from reprlib import repr as brief
from typing import Annotated, Any, TypeVar

import msgspec
from starlette.exceptions import HTTPException

from hotshoe.adapters.files import ForbiddenPathError, find_allowed_adapter
from hotshoe.errors import CheckpointError, RequestError
from hotshoe.frontend import Frontend
from hotshoe.messages import Adapter
from hotshoe.server.body import Body, typed
from hotshoe.server.engines import Engines
from hotshoe.server.errors import UnknownModelError
from hotshoe.server.exchange import Exchange, Reader

logger = logging.getLogger("hotshoe")

T = TypeVar("T")

MAX_ADAPTERS = 4096


@dataclass(frozen=True)
class Catalog:
    """What `model` may name. It is replaced and never changed, so a request sees one version."""

    model_names: Sequence[str]
    adapters: Mapping[str, Adapter]

    @classmethod
    def of(cls, model_names: Sequence[str], adapters: Sequence[Adapter]) -> "Catalog":
        return cls(model_names, {adapter.name: adapter for adapter in adapters})

    @property
    def names(self) -> list[str]:
        return [*self.model_names, *self.adapters]

    def read(self, protocol: Reader[T], body: Body, frontend: Frontend) -> T:
        """Read a request in any protocol, and give its work the adapter that it names."""
        reply = protocol(body, frontend, self.names)
        if isinstance(reply, Exchange) and body.get("model") in self.adapters:
            generation = reply.generation
            generation.adapters = [self.adapters[body["model"]]] * len(generation.jobs)
        return reply


class _Unload(msgspec.Struct):
    lora_name: Annotated[str, msgspec.Meta(min_length=1, max_length=256)]


class _Load(_Unload):
    lora_path: Annotated[str, msgspec.Meta(min_length=1, max_length=4096)]
    load_inplace: bool = False


class Adapters:
    """Requests carry their adapter's files, so a new engine needs telling nothing."""

    def __init__(
        self,
        engines: Engines,
        catalog: Catalog,
        root: Path | None,
        all_names: Callable[[], Sequence[str]],
    ) -> None:
        """`all_names` gives those of every model and adapter of the server."""
        self.catalog = catalog
        self._engines = engines
        self._root = root
        self._all_names = all_names
        self._changing = asyncio.Lock()

    async def load(self, body: Body) -> dict[str, Any]:
        root, request = self._allowed_root(), typed(body, _Load)
        name = request.lora_name
        async with self._changing:
            self._check_name(request)
            try:
                adapter = await asyncio.to_thread(
                    find_allowed_adapter, name, request.lora_path, root
                )
                await self._engines.load_adapter(adapter)
            except ForbiddenPathError as error:
                raise HTTPException(403, str(error)) from None
            except CheckpointError as error:
                raise RequestError(str(error), "lora_path") from None
            self._check_name(request)  # Another model may have taken it meanwhile.
            self._replace(name, {**self.catalog.adapters, name: adapter})
        logger.info("Loaded the adapter %r", name)
        return {"id": name, "object": "model", "loaded": True}

    async def unload(self, body: Body) -> dict[str, Any]:
        self._allowed_root()
        name = typed(body, _Unload).lora_name
        async with self._changing:
            if name not in (adapters := self.catalog.adapters):
                raise UnknownModelError(
                    f"no adapter is named {brief(name)}: /v1/models lists them", "lora_name"
                )
            self._replace(name, {key: each for key, each in adapters.items() if key != name})
        logger.info("Unloaded the adapter %r", name)
        return {"id": name, "object": "model", "loaded": False}

    def _allowed_root(self) -> Path:
        if self._root is None:
            raise HTTPException(
                403, "this server's adapters are fixed: start it with --allowed-lora-path FOLDER"
            )
        return self._root

    def _check_name(self, request: _Load) -> None:
        name, adapters = request.lora_name, self.catalog.adapters
        if name in self.catalog.model_names or not name.isprintable():
            fault = "is the model's own name, or is not printable: use another"
        elif name not in adapters and name in self._all_names():
            fault = "names another model, or an adapter of one: use another"
        elif name in adapters and not request.load_inplace:
            fault = "is loaded already: unload it first, or set load_inplace"
        elif name not in adapters and len(adapters) >= MAX_ADAPTERS:
            fault = f"would pass the limit of {MAX_ADAPTERS} adapters: unload one"
        else:
            return
        raise RequestError(f"{brief(name)} {fault}", "lora_name")

    def _replace(self, name: str, adapters: Mapping[str, Adapter]) -> None:
        old = self.catalog.adapters.get(name)
        self.catalog = Catalog(self.catalog.model_names, adapters)
        if old and all(adapter.digest != old.digest for adapter in adapters.values()):
            self._engines.forget_adapter(old.digest)
