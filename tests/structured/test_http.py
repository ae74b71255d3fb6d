import json
from typing import Literal

import openai
import pytest
from pydantic import BaseModel, Field

from hotshoe import RequestError, StructuredOutputs
from hotshoe.server.structured import structured_outputs
from tests.server.harness import Server

SCHEMA = {"type": "boolean"}


class Item(BaseModel):
    size: Literal["small", "large"]
    count: int = Field(ge=1, le=99)


class Order(BaseModel):
    note: str | None = Field(max_length=8)
    items: list[Item] = Field(min_length=1, max_length=2)


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    with Server(tiny_model, tmp_path_factory.mktemp("structured") / "log") as server:
        yield server.wait_until_ready()
        server.wait_until_idle()
        assert "Traceback" not in server.log


def test_the_sdk_parses_a_pydantic_model(server):
    asked = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}], "seed": 0, "n": 2}
    asked |= {"response_format": Order, "logit_bias": {"10": -20}}
    parsed = [c.message.parsed for c in server.client.chat.completions.parse(**asked).choices]
    assert [type(each) for each in parsed] == [Order, Order]
    with server.client.chat.completions.stream(**asked) as stream:
        assert [c.message.parsed for c in stream.get_final_completion().choices] == parsed


def test_bans_that_leave_no_token_are_the_requests_fault(server):
    with pytest.raises(openai.BadRequestError, match="no token can be chosen"):
        server.chat(extra_body={"guided_choice": ["yes"], "bad_words": ["y"]})


def test_both_routes_take_constraints_and_bans(server):
    extra = {"guided_choice": ["yes", "no"], "bad_words": ["y"]}
    assert server.complete("Hi", extra_body=extra).choices[0].text == "no"
    assert server.chat(extra_body=extra).choices[0].message.content == "no"
    reply = server.complete("Hi", max_tokens=3, extra_body={"allowed_token_ids": [97]})
    assert reply.choices[0].text == "aaa"


def test_a_list_of_prompts_shares_a_grammar_within_a_limit(server):
    reply = server.complete(["a", "b", "c"], n=2, extra_body={"guided_regex": "ok"})
    assert [choice.text for choice in reply.choices] == ["ok"] * 6
    with pytest.raises(openai.BadRequestError, match="bytes of schema or grammar"):
        server.complete(["a"] * 1000, extra_body={"guided_regex": "a" * 10_000})


def test_a_schema_that_does_not_compile_is_a_400_before_any_stream(server):
    wanted = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"uniqueItems": True}}}
    with pytest.raises(openai.BadRequestError, match="uniqueItems"):
        server.chat(response_format=wanted, stream=True)
    reply = server.chat(extra_body={"json_schema": SCHEMA})
    assert isinstance(json.loads(reply.choices[0].message.content), bool)


@pytest.mark.parametrize(
    ("body", "fields"),
    [
        ({"response_format": {"type": "text"}, "grammar": "", "structured_outputs": {}}, None),
        ({"response_format": {"type": "json_object"}}, {"json_object": True}),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, {"json": SCHEMA}),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {}}}}, {"json": {}}),
        ({"structured_outputs": {"regex": "a", "json": None, "other": False}}, {"regex": "a"}),
        ({"response_format": {"type": "text"}, "guided_json": "{}"}, {"json": "{}"}),
        ({"guided_regex": "a"}, {"regex": "a"}),
        ({"guided_grammar": "g"}, {"grammar": "g"}),
        ({"grammar": "g"}, {"grammar": "g"}),
    ],
)
def test_each_spelling_is_read(body, fields):
    assert structured_outputs(body) == (fields and StructuredOutputs(**fields))


@pytest.mark.parametrize(
    "body",
    [
        {"response_format": "json"},
        {"response_format": {"type": "structural_tag"}},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "a"}}},
        {"structured_outputs": {"regex": "a", "choice": ["a"]}},
        {"structured_outputs": {"json": SCHEMA, "whitespace_pattern": " *"}},
        {"guided_choice": "a"},
        {"guided_json": SCHEMA, "guided_whitespace_pattern": " *"},
        {"response_format": {"type": "json_object"}, "grammar": "g"},
    ],
)
def test_a_bad_field_is_named(body):
    with pytest.raises(RequestError, match=[*body][-1]) as caught:
        structured_outputs(body)
    assert caught.value.param == [*body][-1]
