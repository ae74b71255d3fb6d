"""Inputs to validated work for an embedding model or a cross-encoder, for `LLM` and for HTTP."""

from collections.abc import Iterator, Sequence
from numbers import Integral
from reprlib import repr as brief
from typing import Any, Literal, NamedTuple

import msgspec

from hotshoe.errors import RequestError
from hotshoe.messages import ModelInfo, PoolingInfo, PoolingRequest
from hotshoe.params import PoolingParams, check_number
from hotshoe.text.inputs import InputTokenizer, PairTokenizer
from hotshoe.validation import QUICK_TO_TOKENIZE, checked_token_ids, wrong_task


class PoolingInput(NamedTuple):
    token_ids: list[int]
    request: PoolingRequest


class _Inputs:
    task: Literal["embed", "score"]
    _tokenizer: InputTokenizer

    def __init__(self, info: ModelInfo, longest_token: int) -> None:
        if info.pooling is None or info.pooling.task != self.task:
            raise wrong_task(info, self.task)
        self._info = info
        self._model: PoolingInfo = info.pooling
        self._most_characters = QUICK_TO_TOKENIZE + info.max_model_len * longest_token

    def _request(self, params: PoolingParams) -> PoolingRequest:
        model, size = self._model, params.dimensions
        if size is not None:
            check_number("dimensions", size, Integral, 1, model.width)
            sizes = model.cut_sizes
            if sizes is not None and size not in (*sizes, model.dimensions, model.width):
                allowed = " or ".join(map(str, sorted({*sizes, model.dimensions, model.width})))
                raise RequestError(
                    f"dimensions is {size}, and this model gives {allowed}: leave it out or, if "
                    "the model was trained to be cut shorter, load it with --matryoshka",
                    "dimensions",
                )
        activated = model.activated if params.use_activation is None else params.use_activation
        return PoolingRequest(int(size or model.dimensions), bool(activated))

    def _num_kept(self, params: PoolingParams) -> int | None:
        asked, most = params.truncate_prompt_tokens, self._info.max_model_len
        if asked is None:
            return None
        keep, least = most if asked == -1 else asked, self._tokenizer.num_markers + 1
        check_number("truncate_prompt_tokens", keep, Integral, least, most)
        return keep

    def _prompt(self, params: PoolingParams) -> str:
        name = self._model.default_prompt_name if params.prompt_name is None else params.prompt_name
        if name not in (None, *self._model.prompts):
            known = ", ".join(self._model.prompts) or "none"
            raise RequestError(
                f"the model has no prompt named {brief(name)}: it has {known}", "prompt_name"
            )
        return "" if name is None else self._model.prompts[name]

    def _encode(self, texts: Sequence[str], keep: int | None, param: str) -> Iterator[list[int]]:
        most = self._most_characters
        if keep is None and (longest := max(map(len, texts), default=0)) > most:
            raise self._too_long(f"a text has {longest} characters", param)
        return self._tokenizer.encode([text[:most] for text in texts], param)

    def _checked(self, ids: Sequence[Any], index: int, param: str) -> list[int]:
        if len(ids) == 0:
            raise RequestError(f"input {index} has no tokens: give it some text", param)
        if len(ids) > self._info.max_model_len:
            raise self._too_long(f"input {index} has {len(ids)} tokens", param)
        return checked_token_ids(ids, self._info, param)

    def _too_long(self, size: str, param: str) -> RequestError:
        return RequestError(
            f"{size}, and the model's maximum context length is {self._info.max_model_len} "
            "tokens: shorten it, or set truncate_prompt_tokens to -1",
            param,
        )


class EmbeddingInputs(_Inputs):
    task = "embed"

    def __init__(self, info: ModelInfo, longest_token: int) -> None:
        super().__init__(info, longest_token)
        self._tokenizer = InputTokenizer(info.tokenizer.definition, self._model.lower_case)

    def read(
        self, inputs: Sequence[str | Sequence[Any]], params: PoolingParams, param: str
    ) -> list[PoolingInput]:
        """Token ids bring their own markers, and get no prompt."""
        plain, keep, prompt = self._request(params), self._num_kept(params), self._prompt(params)
        texts = [prompt + each for each in inputs if isinstance(each, str)]
        if params.prompt_name is not None and len(texts) < len(inputs):
            raise RequestError("prompt_name goes only with text, not token ids", "prompt_name")
        skips_prompt = prompt and not self._model.include_prompt
        num_skipped = self._tokenizer.prompt_length(prompt) if skips_prompt else 0
        prompted = msgspec.structs.replace(plain, num_skipped=num_skipped)
        encoded, results = self._encode(texts, keep, param), []
        for index, each in enumerate(inputs):
            is_text = isinstance(each, str)
            bare = next(encoded) if is_text else self._bare(each, index, param)
            ids = self._tokenizer.framed(bare, keep)
            checked, request = self._checked(ids, index, param), prompted if is_text else plain
            if len(checked) <= request.num_skipped:
                raise RequestError(f"input {index} has no tokens after its prompt: add some", param)
            results.append(PoolingInput(checked, request))
        return results

    def _bare(self, ids: Sequence[Any], index: int, param: str) -> list[int]:
        """Another tokenizer's ids would give a vector that means nothing, and looks like any."""
        if (bare := self._tokenizer.unframed(ids)) is None:
            raise RequestError(
                f"input {index} is token ids without the markers that this model's tokenizer adds "
                f"to every text, {self._tokenizer.framed([], None)}: send text. LangChain sends "
                "OpenAI's ids unless it is given check_embedding_ctx_length=False",
                param,
            )
        return bare


class PairInputs(_Inputs):
    task = "score"
    _tokenizer: PairTokenizer

    def __init__(self, info: ModelInfo, longest_token: int) -> None:
        super().__init__(info, longest_token)
        self._tokenizer = PairTokenizer(info.tokenizer.definition, self._model.lower_case)

    def read(
        self, queries: Sequence[str], documents: Sequence[str], params: PoolingParams
    ) -> list[PoolingInput]:
        """There is one query, or one for each document."""
        if len(queries) not in (1, len(documents)):
            raise RequestError(
                f"there are {len(queries)} queries and {len(documents)} documents: give one "
                "query, or one for each",
                "query",
            )
        request, keep, prompt = self._request(params), self._num_kept(params), self._prompt(params)
        firsts, results = list(self._encode([prompt + q for q in queries], keep, "query")), []
        for index, second in enumerate(self._encode(documents, keep, "documents")):
            ids, start = self._tokenizer.paired(firsts[index % len(firsts)], second, keep)
            segmented = msgspec.structs.replace(request, second_segment=start)
            results.append(PoolingInput(self._checked(ids, index, "documents"), segmented))
        return results
