"""The GET routes. None of them waits for the engine, or for a place in the queue."""

import time
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from hotshoe.errors import EngineError
from hotshoe.server.body import json_response
from hotshoe.server.engines import total_stats
from hotshoe.server.fields import served_name
from hotshoe.server.generate import Service
from hotshoe.server.guard import Keys
from hotshoe.server.page import page_response


def status_routes(service: Service, keys: Keys) -> list[Route]:
    served, created = service.models, int(time.time())

    def failure() -> str | None:
        reasons = (service.admission.refusal, *(each.engines.failure for each in served))
        return next(filter(None, reasons), None)

    def load() -> dict[str, Any]:
        replicas = [
            {"model": each.names[0], **vars(replica)}
            for each in served
            for replica in each.engines.replicas or ()
        ]
        return {
            "num_requests": sum(each.engines.dispatcher.num_requests for each in served),
            "engine": total_stats([each.engines.stats for each in served]),
            **({"replicas": replicas} if replicas else {}),
        }

    def model_card(name: str) -> dict[str, Any]:
        found = served.find(name)
        return {
            "id": name,
            "object": "model",
            "created": created,
            "owned_by": "hotshoe",
            "max_model_len": found.engines.frontend.info.max_model_len,
            **({} if name in found.names else {"parent": found.names[0]}),
        }

    async def models(_: Request) -> Response:
        return json_response({"object": "list", "data": list(map(model_card, served.names))})

    async def model(request: Request) -> Response:
        return json_response(model_card(served_name(request.path_params["name"], served.names)))

    async def health(request: Request) -> Response:
        # Anyone may ask, but the details are for those with the key.
        is_trusted = keys.admit(request.headers)
        if reason := failure():
            raise EngineError(reason if is_trusted else "the server cannot take requests now")
        return json_response({"status": "ok", **(load() if is_trusted else {})})

    async def status(_: Request) -> Response:
        info = served.default.engines.frontend.info
        return json_response(
            {
                "model": served.default.names[0],
                "max_model_len": info.max_model_len,
                "sampling_defaults": info.sampling_defaults,
                "setup": served.default.engines.setup,
                "failure": failure(),
                "num_output_tokens": service.metrics.num_output_tokens,
                **load(),
            }
        )

    async def metrics(_: Request) -> Response:
        return service.metrics.response()

    async def page(_: Request) -> Response:
        return page_response()

    return [
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
        Route("/health", health),
        Route("/status", status),
        Route("/metrics", metrics),
        Route("/", page),
    ]
