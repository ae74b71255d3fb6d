"""Each bad request is refused with its reason, while a neighbour is partway through its reply."""

import json
from contextlib import contextmanager

import openai
import pytest

from hotshoe import RequestError, SamplingParams
from hotshoe.frontend import Job
from hotshoe.server.limits import check_size
from tests.server.harness import wait_for
from tests.server.scripted import CONTEXT, VOCAB_SIZE

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
VALID = {
    CHAT: {"messages": [{"role": "user", "content": "Hello"}]},
    COMPLETIONS: {"prompt": "Hello"},
}
BAD_IDS = [-1, VOCAB_SIZE, 2**63]


def _neighbour(server):
    return server.complete("world", max_tokens=3, temperature=0, logprobs=3, stream=True)


def _scores(stream):
    return [chunk.choices[0].logprobs.top_logprobs for chunk in stream]


@pytest.fixture(scope="module")
def undisturbed(_scripted):
    return _scores(_neighbour(_scripted))


@pytest.fixture
def refused(scripted, undisturbed):
    @contextmanager
    def beside_a_neighbour():
        with scripted.stalling_after(1) as stalled_at:
            stream = _neighbour(scripted)
            wait_for(lambda: scripted.stat("num_steps") == stalled_at)
            yield
            assert scripted.health()["num_requests"] == 1
        assert _scores(stream) == undisturbed

    def refused(path, body, status=400, **options):
        if isinstance(body, dict):
            body = json.dumps(VALID[path] | {"stream": True} | body)
        with beside_a_neighbour():
            response = scripted.http.post(path, content=body, **options)
        assert response.status_code == status
        assert response.headers["content-type"] == "application/json"
        error = json.loads(response.content, parse_constant=pytest.fail)["error"]
        assert error.keys() == {"message", "type", "param", "code"}
        assert len(error["message"]) < 400
        return error

    return refused


@pytest.mark.parametrize("path", VALID)
@pytest.mark.parametrize(
    ("field", "value", "reason"),
    [
        *[("stop_token_ids", [bad], "not a token id") for bad in [*BAD_IDS, True, 1.5]],
        *[("logit_bias", {bad: 1}, "not a token id") for bad in [*BAD_IDS, "AI"]],
        ("logit_bias", {5: 101}, "-100 to 100"),
        ("logit_bias", [5], "must map"),
        ("temperature", -1, "from 0 to"),
        ("temperature", "NaN", "must be a number"),
        ("repetition_penalty", 0, "from 0.01"),
        ("top_p", 1.5, "from 0 to 1"),
        ("max_tokens", -2, "0 or more"),
        ("min_tokens", 2**70, "min_tokens"),
        ("seed", 2**64, "whole number"),
        ("n", 0, "from 1"),
        ("n", 10**9, "to 256"),
        ("stop", ["a"] * 100_000, "at most 256"),
        ("stop", "a" * 5000, "1024 characters"),
        ("stop", [""], "1 to"),
        ("stream", "yes", "bool"),
        ("best_of", 2, "not supported"),
        ("suffix", "x", "not supported"),
        ("response_format", {"type": "xml"}, "must be text"),
        ("mirostat", 2, "not supported"),
        ("structural_tag", "{}", "not supported"),
        ("chat_template", "{{ 1 }}", "not supported"),
        ("truncate_prompt_tokens", 0, "from 1 to"),
        *[("allowed_token_ids", [bad], "not a token id") for bad in BAD_IDS],
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_field(refused, path, field, value, reason):
    error = refused(path, {field: value})
    assert error["param"] == field and reason in error["message"]


@pytest.mark.parametrize(
    ("prompt", "reason"),
    [
        *[([5, bad], "not a token id") for bad in BAD_IDS],
        ([[5], [5, -1]], "not a token id"),
        (["a", 5], "a list of either"),
        ([], "no tokens"),
        (None, "missing"),
        (["a"] * 5000, "limit of 4096"),
        ([5] * CONTEXT, f"has {CONTEXT} tokens, and the model's maximum context length is 256"),
        ([5] * (CONTEXT + 1), "has 257 tokens, and the model's maximum context length is 256"),
        ("a " * 4_000_000, "has at least"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_prompt(refused, prompt, reason):
    error = refused(COMPLETIONS, {"prompt": prompt})
    assert error["param"] == "prompt" and reason in error["message"]


def test_biases_are_counted_over_all_prompts(refused):
    body = {"prompt": [[5]] * 4096, "logit_bias": dict.fromkeys(range(300), 1)}
    assert "limit of 1048576" in refused(COMPLETIONS, body)["message"]


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_biases_are_counted_over_all_choices(refused, path):
    body = {"n": 256, "logit_bias": dict.fromkeys(range(4097), 1)}
    assert "limit of 1048576" in refused(path, body)["message"]


@pytest.mark.parametrize(
    ("field", "value"), [("allowed_token_ids", [5] * 4097), ("bad_words", ["a" * 200] * 2)]
)
def test_lists_of_tokens_are_counted_over_all_prompts(refused, field, value):
    error = refused(COMPLETIONS, {"prompt": [[5]] * 4096, field: value})
    assert error["param"] == field and "over the limit" in error["message"]


def test_a_chats_field_in_a_completion(refused):
    tools = [{"type": "function", "function": {"name": "f"}}]
    assert refused(COMPLETIONS, {"tools": tools})["param"] == "tools"


def test_prompt_logprobs_are_counted_over_all_choices(refused):
    body = {"prompt": [[5] * 200] * 4, "n": 256, "echo": True, "logprobs": 20}
    assert "limit of 4194304" in refused(COMPLETIONS, body)["message"]


def test_prompt_tokens_are_counted_over_all_choices():
    job = Job(None, [5] * 2**15, SamplingParams(n=256))
    check_size([job] * 2, "prompt")
    with pytest.raises(RequestError, match="limit of 16777216"):
        check_size([job] * 3, "prompt")


def _user(**fields):
    return {"messages": [{"role": "user", **fields}]}


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ({"messages": []}, "one or more"),
        ({"messages": ["Hello"]}, "role is one of"),
        (_user(role="user|><|assistant"), "role is one of"),
        (_user(content=5), "must be a string"),
        (_user(content=[{"type": "text"}]), "must look like"),
        (_user(content=[{"type": "image_url", "image_url": {"url": "a.png"}}]), "only text"),
        (_user(tool_calls=[{"function": {"arguments": "{"}}]), "has a name"),
        (_user(extra=json.loads("[" * 100 + "]" * 100)), "limit of 64"),
        (_user(content="a" * 300), "maximum context length is 256"),
        ({"logprobs": True, "top_logprobs": 21}, "<= 20"),
        ({"top_logprobs": 2}, "needs logprobs"),
    ],
    ids=lambda value: str(value)[:48],
)
def test_a_bad_chat(refused, body, reason):
    assert reason in refused(CHAT, body)["message"]


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (b'{"prompt": "a", "temperature": NaN}', "finite"),
        (b'{"prompt": "a", "temperature": Infinity}', "finite"),
        (b'{"prompt": "a", "temperature": 1e999}', "finite"),
        (b'{"prompt": "\\ud800"}', "UTF-8"),
        (b'{"prompt": "\xff"}', "UTF-8"),
        (b"[]", "JSON object"),
        (b"", "JSON object"),
        (b'{"prompt": "a", "extra": ' + b"[" * 100_000 + b"]" * 100_000 + b"}", "limit of 64"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_body_that_is_not_a_request(refused, body, reason):
    assert reason in refused(COMPLETIONS, body)["message"]


@pytest.mark.parametrize("chunked", [False, True])
def test_a_huge_body(refused, chunked):
    body = b" " * (16 * 2**20 + 1)
    assert "16777216" in refused(COMPLETIONS, iter([body]) if chunked else body, 413)["message"]


def test_an_unknown_model_path_or_method(refused):
    error = refused(CHAT, {"model": "gpt-4"}, 404)
    assert error["code"] == "model_not_found" and "use tiny" in error["message"]
    assert CHAT in refused("/chat/completions", b"{}", 404)["message"]
    refused("/health", b"{}", 405)


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://pages.test"},
        {"Origin": "http://localhost:1"},
        {"Origin": "null"},
        {"Host": "pages.test", "Origin": "http://pages.test"},
        {"Host": "127.0.0.1.pages.test"},
    ],
)
def test_other_origins_and_hosts(refused, headers):
    assert "is refused" in refused(CHAT, {}, 403, headers=headers)["message"]


@pytest.mark.parametrize("host", ["localhost:8000", "[::1]:8000", "127.0.0.1", "proxy.test"])
def test_the_servers_own_names_are_let_in(scripted, host):
    headers = {"Host": host, "Origin": f"http://{host}"}
    assert scripted.http.get("/v1/models", headers=headers).status_code == 200


def test_an_empty_prompt_needs_a_bos(tiny, scripted):
    with pytest.raises(openai.BadRequestError, match="no tokens"):
        tiny.complete("")
    assert scripted.complete("").usage.prompt_tokens == 1
