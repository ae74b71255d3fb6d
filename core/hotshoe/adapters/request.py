"""How a caller of `LLM` names an adapter."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from reprlib import repr as brief

from hotshoe.adapters.files import find_adapter
from hotshoe.checkpoint.sources import is_hub_name
from hotshoe.errors import RequestError
from hotshoe.messages import Adapter


@dataclass(frozen=True)
class LoRARequest:
    lora_name: str
    """For messages."""
    lora_int_id: int = 0
    """Taken because vLLM needs it. Here an adapter is known by its content."""
    lora_path: str | os.PathLike[str] = ""
    """A folder that PEFT saved, or a name on the hub."""


LoraRequests = LoRARequest | Sequence[LoRARequest | None] | None
"""One for all prompts, or one for each."""


class AdapterFinder:
    """A folder is read at each call, so that it may change. The hub is asked once."""

    def __init__(self, download_dir: str | None) -> None:
        self._download_dir = download_dir
        self._downloaded: dict[LoRARequest, Adapter] = {}

    def find(self, requests: LoraRequests, num_prompts: int) -> list[Adapter | None]:
        each = requests if isinstance(requests, Sequence) else [requests] * num_prompts
        if len(each) != num_prompts or not all(isinstance(r, LoRARequest | None) for r in each):
            raise RequestError(
                f"lora_request takes a LoRARequest, or one for each of the {num_prompts} prompts, "
                f"not {brief(requests)}",
                "lora_request",
            )
        found = {request: self._find(request) for request in dict.fromkeys(each) if request}
        return [found[request] if request else None for request in each]

    def _find(self, request: LoRARequest) -> Adapter:
        if request in self._downloaded:
            return self._downloaded[request]
        path = os.fspath(request.lora_path)
        adapter = find_adapter(request.lora_name, path, self._download_dir)
        if is_hub_name(path):
            self._downloaded[request] = adapter
        return adapter
