"""Every POST route: its path, what answers it, and the shape of its errors."""

from typing import Any

from hotshoe.server import errors
from hotshoe.server.anthropic import errors as anthropic_errors
from hotshoe.server.anthropic.messages import MessagesExchange
from hotshoe.server.anthropic.request import count_tokens
from hotshoe.server.embeddings import EmbeddingsExchange, RerankExchange
from hotshoe.server.exchange import Exchange, Reader
from hotshoe.server.openai.chat import ChatExchange
from hotshoe.server.openai.completions import CompletionExchange
from hotshoe.server.openai.responses.exchange import ResponsesExchange
from hotshoe.server.openai.responses.request import count_input_tokens
from hotshoe.server.tokenize import detokenize, tokenize

EXCHANGES: dict[str, Reader[Exchange]] = {
    "/v1/chat/completions": ChatExchange,
    "/v1/completions": CompletionExchange,
    "/v1/responses": ResponsesExchange,
    "/v1/messages": MessagesExchange,
    "/v1/embeddings": EmbeddingsExchange,
    **dict.fromkeys(("/v1/rerank", "/v2/rerank", "/rerank"), RerankExchange),
}
"""The routes that run the model."""

QUERIES: dict[str, Reader[object]] = {
    "/v1/responses/input_tokens": count_input_tokens,
    "/v1/messages/count_tokens": count_tokens,
    "/tokenize": tokenize,
    "/detokenize": detokenize,
}
"""The routes that need only the tokenizer, and so neither wait for the engine nor fail with it."""


def describe_error_at(path: str, error: Exception) -> tuple[int, dict[str, Any]]:
    """The status and body for `error`, as clients of `path` expect. Any path will do."""
    is_anthropic = path.startswith("/v1/messages")
    describe = anthropic_errors.describe_error if is_anthropic else errors.describe_error
    return describe(error)
