"""The models behind the endpoint, and which of them a request names."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from hotshoe.server.adapters import Adapters, Catalog
from hotshoe.server.body import Body
from hotshoe.server.engines import Engines
from hotshoe.server.fields import served_name
from hotshoe.server.settings import ModelSettings


@dataclass(frozen=True)
class Model:
    names: Sequence[str]
    engines: Engines
    adapters: Adapters


class Models:
    def __init__(self, served: Sequence[tuple[ModelSettings, Engines]]) -> None:
        self._models: list[Model] = []
        for settings, engines in served:
            catalog = Catalog.of(settings.names, settings.adapters)
            adapters = Adapters(engines, catalog, settings.allowed_lora_path, lambda: self.names)
            self._models.append(Model(settings.names, engines, adapters))
        self.default = self._models[0]

    def __iter__(self) -> Iterator[Model]:
        return iter(self._models)

    @property
    def names(self) -> list[str]:
        return [name for model in self for name in model.adapters.catalog.names]

    def find(self, name: object) -> Model:
        """Raises `UnknownModelError`. What is not a name is left for a protocol to refuse."""
        if len(self._models) == 1 or not isinstance(name, str):
            return self.default
        name = served_name(name, self.names)
        return next(model for model in self if name in model.adapters.catalog.names)

    def check_any_running(self) -> None:
        if all(model.engines.failure for model in self):
            self.default.engines.check_running()

    async def load_adapter(self, body: Body) -> dict[str, Any]:
        return await self.find(body.get("model")).adapters.load(body)

    async def unload_adapter(self, body: Body) -> dict[str, Any]:
        return await self.find(body.get("lora_name")).adapters.unload(body)
