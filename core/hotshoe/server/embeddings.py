"""/v1/embeddings as OpenAI has it, and /v1/rerank as Jina and Cohere do."""

import base64
import secrets
import time
from collections.abc import Sequence
from typing import Annotated, Any, Literal, NoReturn

import msgspec

from hotshoe.errors import EngineError, RequestError
from hotshoe.frontend import Frontend, Job
from hotshoe.generation import Generation
from hotshoe.params import PoolingParams
from hotshoe.server.body import Body, typed
from hotshoe.server.exchange import Exchange
from hotshoe.server.fields import refuse_fields, served_name
from hotshoe.server.limits import MAX_SEQUENCES, check_size
from hotshoe.text.stream import Delta
from hotshoe.vectors import floats_of

# Fields of other servers that would change the reply, with the values that ask for nothing.
_NOT_IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "add_special_tokens": (True,),
    "embed_dtype": ("float32",),
    "endianness": ("native", "little"),
    "instruction": (),
    "max_chunks_per_doc": (),
    "max_tokens_per_doc": (0,),
    "max_tokens_per_query": (0,),
    "messages": (),
    "rank_fields": (["text"],),
    "stream": (False,),
    "truncation_side": ("right",),
}


class _Request(msgspec.Struct, kw_only=True):
    model: str | None = None
    cache_salt: Annotated[str, msgspec.Meta(max_length=1024)] | None = None


class _Embeddings(_Request, kw_only=True):
    input: str | list[str | int | list[int]]
    encoding_format: Literal["float", "base64"] = "float"


class _Document(msgspec.Struct):
    text: str


class _Rerank(_Request, kw_only=True):
    query: str
    documents: list[str | _Document]
    top_n: Annotated[int, msgspec.Meta(ge=0)] = 0
    return_documents: bool = True


class _PoolingExchange(Exchange):
    streamed = False

    def __init__(self, request: _Request, model: str, jobs: Sequence[Job], param: str) -> None:
        check_size(jobs, param)
        self.generation = Generation(jobs, request.cache_salt)
        num_tokens = sum(len(job.token_ids) for job in jobs)
        usage = {"prompt_tokens": num_tokens, "total_tokens": num_tokens}
        self._envelope = {"model": model, "usage": usage}

    def events(self, delta: Delta) -> NoReturn:
        raise TypeError("vectors are never streamed")

    def last_events(self, error: EngineError | None) -> NoReturn:
        raise TypeError("vectors are never streamed")


class EmbeddingsExchange(_PoolingExchange):
    def __init__(self, body: Body, frontend: Frontend, model_names: Sequence[str]) -> None:
        params, request = _params(body), typed(body, _Embeddings)
        model, given = served_name(request.model, model_names), request.input
        inputs = [given] if isinstance(given, str) else [x for x in given if not isinstance(x, int)]
        is_one_list_of_ids = given and not inputs
        if not is_one_list_of_ids:
            _check_count(len(inputs), "input")
            if not isinstance(given, str) and len(inputs) < len(given):
                raise RequestError("input mixes token ids with texts or lists: send one", "input")
        jobs = frontend.embedding_jobs([given] if is_one_list_of_ids else inputs, params, "input")
        super().__init__(request, model, jobs, "input")
        self._encode = floats_of if request.encoding_format == "float" else _base64_of

    def whole(self, choices: list[Delta]) -> dict[str, Any]:
        return {
            "id": f"embd-{secrets.token_hex(16)}",
            "object": "list",
            "created": int(time.time()),
            "data": [
                {"index": each.prompt_index, "object": "embedding", "embedding": self._encode(each)}
                for each in choices
            ],
            **self._envelope,
        }


class RerankExchange(_PoolingExchange):
    def __init__(self, body: Body, frontend: Frontend, model_names: Sequence[str]) -> None:
        params, request = _params(body), typed(body, _Rerank)
        model = served_name(request.model, model_names)
        _check_count(len(request.documents), "documents")
        texts = [each if isinstance(each, str) else each.text for each in request.documents]
        jobs = frontend.score_jobs([request.query], texts, params)
        super().__init__(request, model, jobs, "documents")
        self._texts = texts if request.return_documents else None
        self._top_n = request.top_n or None

    def whole(self, choices: list[Delta]) -> dict[str, Any]:
        scores = [floats_of(each)[0] for each in choices]
        ranked = sorted(range(len(scores)), key=lambda index: -scores[index])
        results = [
            {"index": index, "relevance_score": scores[index]}
            | ({"document": {"text": self._texts[index]}} if self._texts else {})
            for index in ranked[: self._top_n]
        ]
        return {"id": f"rerank-{secrets.token_hex(16)}", "results": results, **self._envelope}


def _params(body: Body) -> PoolingParams:
    refuse_fields(body, _NOT_IMPLEMENTED)
    older_name = {"use_activation": body["normalize"]} if "normalize" in body else {}
    return typed(older_name | body, PoolingParams)


def _check_count(count: int, param: str) -> None:
    if not 1 <= count <= MAX_SEQUENCES:
        raise RequestError(
            f"{param} has {count} items, and one request takes from 1 to {MAX_SEQUENCES}", param
        )


def _base64_of(delta: Delta) -> str:
    return base64.b64encode(delta.vector).decode()
