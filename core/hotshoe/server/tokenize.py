"""/tokenize and /detokenize, for vLLM's clients and for llama.cpp's."""

from collections.abc import Sequence
from typing import Annotated, Any

import msgspec

from hotshoe.errors import RequestError
from hotshoe.frontend import Frontend
from hotshoe.server.body import Body, typed
from hotshoe.server.fields import refuse_unimplemented, served_name
from hotshoe.server.limits import MAX_TOKENIZED_BYTES, check_tokenizable
from hotshoe.server.openai.chat import chat_options
from hotshoe.text.detokenizer import decode_with_offsets
from hotshoe.text.tokenizer import Tokenizer
from hotshoe.validation import checked_token_ids


class _Tokenize(msgspec.Struct):
    model: str | None = None
    prompt: str = ""
    add_special_tokens: bool = True
    return_token_strs: bool = False
    # llama.cpp's spelling, with its default.
    content: str = ""
    add_special: bool = False
    with_pieces: bool = False


class _Detokenize(msgspec.Struct):
    tokens: Annotated[list[int], msgspec.Meta(max_length=MAX_TOKENIZED_BYTES)]
    model: str | None = None


def tokenize(body: Body, frontend: Frontend, model_names: Sequence[str]) -> dict[str, Any]:
    request, tokenizer = typed(body, _Tokenize), frontend.tokenizer
    served_name(request.model, model_names)
    refuse_unimplemented(body, parse_special=(True,))
    if len(body.keys() & {"prompt", "content", "messages"}) != 1:
        raise RequestError("send exactly one of prompt, content and messages", "prompt")
    check_tokenizable(body)
    if "messages" in body:
        refuse_unimplemented(body, add_special_tokens=(False,))
        ids = frontend.chat_token_ids(body["messages"], chat_options(body))
    elif "prompt" in body:
        ids = tokenizer.encode(request.prompt, add_special_tokens=request.add_special_tokens)
    else:
        ids = tokenizer.encode(request.content, add_special_tokens=request.add_special)
    return {
        "count": len(ids),
        "max_model_len": frontend.info.max_model_len,
        "tokens": [_piece(tokenizer, each) for each in ids] if request.with_pieces else ids,
        "token_strs": list(map(tokenizer.token_label, ids)) if request.return_token_strs else None,
    }


def detokenize(body: Body, frontend: Frontend, model_names: Sequence[str]) -> dict[str, str]:
    request, tokenizer = typed(body, _Detokenize), frontend.tokenizer
    served_name(request.model, model_names)
    ids = checked_token_ids(request.tokens, frontend.info, "tokens")
    # One token can be hundreds of bytes.
    if sum(len(tokenizer.token_bytes(each)) for each in ids) > MAX_TOKENIZED_BYTES:
        raise RequestError(
            f"the text is over the limit of {MAX_TOKENIZED_BYTES} bytes: send fewer tokens",
            "tokens",
        )
    text, _ = decode_with_offsets(tokenizer, ids)
    # vLLM's clients get back what they tokenized, without the space that some tokenizers add.
    first = tokenizer.encode("a", add_special_tokens=False)[0]
    adds_space = tokenizer.token_bytes(first).startswith(b" ")
    return {"prompt": text.removeprefix(" ") if adds_space else text, "content": text}


def _piece(tokenizer: Tokenizer, token_id: int) -> dict[str, Any]:
    data = tokenizer.token_bytes(token_id)
    try:
        return {"id": token_id, "piece": data.decode()}
    except UnicodeDecodeError:
        return {"id": token_id, "piece": list(data)}
