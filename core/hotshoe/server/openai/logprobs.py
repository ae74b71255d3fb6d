"""A token's logprobs, as OpenAI's chat and Responses both write them."""

from collections.abc import Callable

from hotshoe.server.exchange import Json
from hotshoe.server.openai.exchange import finite
from hotshoe.text.stream import ScoredToken
from hotshoe.text.tokenizer import Tokenizer


def labeller(tokenizer: Tokenizer, *, as_ids: bool) -> Callable[[int], str]:
    """What a token is called. `as_ids` is vLLM's `return_tokens_as_token_ids`."""
    return "token_id:{}".format if as_ids else tokenizer.token_label


def position(token: ScoredToken, tokenizer: Tokenizer, *, as_ids: bool = False) -> Json:
    label, scores = labeller(tokenizer, as_ids=as_ids), token.logprobs

    def candidate(token_id: int, logprob: float) -> Json:
        data = list(tokenizer.token_bytes(token_id))
        return {"token": label(token_id), "logprob": finite(logprob), "bytes": data}

    entry = candidate(token.token_id, scores.logprob)
    entry["top_logprobs"] = list(map(candidate, scores.top_token_ids, scores.top_logprobs))
    if token.hidden:
        entry["bytes"] = []
    return entry
