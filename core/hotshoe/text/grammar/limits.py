"""How large a constraint may be."""

from hotshoe.errors import RequestError

MAX_SCHEMA_BYTES = 2**19
MAX_SCHEMA_DEPTH = 64
MAX_REGEX_BYTES = 2**16
MAX_CHOICE_BYTES = 2**19
MAX_GBNF_BYTES = 2**18
MAX_LARK_BYTES = 2**20
MAX_COMPILE_SECONDS = 2
MAX_COMPILE_BYTES = 2**29
MAX_COMPILE_STACK = 2**23
MAX_MASK_SECONDS = 1


def refusal(message: str) -> RequestError:
    return RequestError(message, "structured_outputs")


def check_size(text: str, limit: int, what: str) -> None:
    try:
        size = len(text.encode())
    except UnicodeEncodeError as error:
        raise refusal(f"{what} is not valid Unicode: {error}") from None
    if size > limit:
        raise refusal(f"{what} has {size} bytes, which is over the limit of {limit}: shorten it")
