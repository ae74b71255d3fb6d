import json
import re
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hotshoe.text import scanner
from hotshoe.text.reply import ReplyParser
from tests.parsers.dialects import OPENS_THINKING, TEMPLATES, TOOLS, Chat, called, tool, written

ARGUMENTS = {"city": ' "Zü\\rich" 😀\n}] </tool_call> ', "days": 3, "unit": "1", "windy": False}
CALLS = [("weather", ARGUMENTS | {"hours": [1.5, 2]}), ("clock", {})]
EVERY = pytest.mark.parametrize("template", TEMPLATES)


def hermes(body):
    return f"<tool_call>\n{body}\n</tool_call>"


CLOCK_CALL = hermes('{"name": "clock", "arguments": {}}')


@EVERY
@pytest.mark.parametrize("skip_special_tokens", [True, False])
@pytest.mark.parametrize("calls", [CALLS[:1], CALLS[1:], CALLS])
def test_calls_are_read_as_the_template_writes_them(template, calls, skip_special_tokens):
    chat = Chat(template, params={"skip_special_tokens": skip_special_tokens}, tools=TOOLS)
    reply = chat.read(written(template, calls))
    assert (called(reply), reply.text, reply.finish_reason) == (calls, "", "tool_calls")


@EVERY
def test_arguments_stream_and_only_a_first_delta_has_id_and_name(template):
    deltas = Chat(template, tools=TOOLS).deltas(written(template, CALLS))
    pieces = [call for delta in deltas for call in delta.tool_calls]
    first, second = ([call for call in pieces if call.index == index] for index in (0, 1))
    assert pieces == first + second
    assert max(len(call.arguments) for call in first) < 12
    assert [(call.id, call.name) for call in first[1:]] == [(None, None)] * (len(first) - 1)
    assert first[0].id != second[0].id


@EVERY
def test_a_reply_cut_at_any_token_ends_with_length(template):
    chat = Chat(template, tools=TOOLS)
    text = written(template, CALLS[:1])
    ids, [whole] = chat.frontend.tokenizer.encode(text), chat.read(text).tool_calls
    for end in range(len(ids)):
        cut = chat.read(ids[:end], "length")
        assert cut.finish_reason == "length"
        for call in cut.tool_calls:
            assert call.name == "weather"
            assert cut.text == ""
            # What began a marker or a character when the cut came is passed on as it stands.
            kept = re.sub(r"(\ufffd| </?|\\n[</a-z]*)$", "", call.arguments)
            assert whole.arguments.startswith(kept)


@EVERY
def test_a_second_call_ends_the_reply_unless_calls_may_be_parallel(template):
    chat = Chat(template, tools=TOOLS, parallel_tool_calls=False)
    text = written(template, CALLS * 2)
    reply = chat.read(text)
    assert (called(reply), reply.text, reply.finish_reason) == (CALLS[:1], "", "tool_calls")
    assert len(reply.token_ids) < len(chat.frontend.tokenizer.encode(text)) / 2


@pytest.mark.parametrize(
    ("template", "reply", "text"),
    [
        ("hermes", f"Let me see.\n\n{CLOCK_CALL}\n", "Let me see."),
        ("hermes", f"One.\n{CLOCK_CALL}\nTwo.", "One.\nTwo."),
        ("hermes", '<tool_call>{"arguments":{},"name":"clock"}</tool_call>', ""),
        ("hermes", hermes('{"name": "clock"}'), ""),
        ("hermes", hermes('{"name": "clock", "arguments": null}'), ""),
        ("hermes", hermes('{"name": "clock", "arguments": "{}"}'), ""),
        ("hermes", hermes('{"name": "clock", "arguments": {}}}'), ""),
        ("hermes", hermes('{"name": "clock", "arguments": {}'), ""),
        ("hermes", hermes('[{"name": "clock", "parameters": {}}]'), ""),
        ("hermes", '<tool_call>{"name": "clock", "arguments": {}}', ""),
        ("qwen-xml", "<function=clock>\n</function>\n</tool_call>", ""),
        ("llama3", '<|python_tag|>{"type": "function", "name": "clock", "parameters": {}}', ""),
        ("mistral", "Wait.[TOOL_CALLS]clock[ARGS]{}", "Wait."),
        ("mistral-list", '[TOOL_CALLS] [{"name": "clock", "arguments": {}}]', ""),
        ("granite", '<tool_call>[{"name": "clock", "arguments": {}}]', ""),
        ("plain", ' {"name": "clock", "arguments": {}}', ""),
    ],
)
def test_what_models_really_write(template, reply, text):
    read = Chat(template, tools=TOOLS).read(reply)
    assert (called(read), read.text, read.finish_reason) == ([("clock", {})], text, "tool_calls")


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("hermes", " Use <tool_call> tags, or <tool_c \n"),
        ("hermes", hermes('{"nome": [1, {"a": "}"}]}')),
        ("hermes", '{"name": "clock", "arguments": {}}'),
        ("qwen-xml", "<tool_call>\n<function name>"),
        ("llama3", '{"name": "Ada", "parameters": {}}'),
        ("llama3", '{"name": "clock", "price": 3}'),
        ("llama3", '[1] says {"name": "clock", "parameters": {}}'),
    ],
)
def test_what_only_looks_like_a_call_is_text(template, text):
    reply = Chat(template, tools=TOOLS).read(text)
    assert (reply.text, reply.tool_calls, reply.finish_reason) == (text, [], "stop")


def test_text_that_spells_a_special_marker_is_no_call():
    text = "[TOOL_CALLS]clock[ARGS]{}"
    reply = Chat("mistral", tools=TOOLS).read(list(text.encode()))
    assert (reply.text, reply.tool_calls) == (text, [])


def test_without_tools_nothing_is_a_call():
    assert Chat("hermes").read(CLOCK_CALL).text == CLOCK_CALL


def test_a_call_that_lacks_a_brace_leaves_the_next_one_whole():
    text = hermes('{"name": "weather", "arguments": {"hours": [1') + CLOCK_CALL
    reply = Chat("hermes", tools=TOOLS).read(text)
    assert [call.arguments for call in reply.tool_calls] == ['{"hours": [1\n', "{}"]


def test_a_stop_string_inside_a_call_is_not_reported_as_a_whole_call():
    reply = Chat("hermes", params={"stop": "days"}, tools=TOOLS).read(written("hermes", CALLS))
    assert (reply.finish_reason, reply.stop_reason) == ("stop", "days")


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "123", "123"),
        ({"type": "string"}, "\n  indented\n", "\n  indented\n"),
        ({"type": "string", "pattern": "^a"}, '"a"', "a"),
        ({"type": "string", "pattern": "^1"}, "1", "1"),
        ({"type": "integer"}, " 12 ", 12),
        ({"type": "integer"}, "many", "many"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, '"12"', '"12"'),
        ({"$ref": "#/properties/other"}, '{"a": [null]}', {"a": [None]}),
        ({"$ref": "#/properties/x"}, "1", "1"),
        ({"$ref": "#/properties/a~1b%20c/anyOf/0"}, "1", "1"),
        ({"$ref": "#/properties/missing"}, "[1]", [1]),
        ({"enum": ["1", 2]}, "1", "1"),
        ({}, "[1]", [1]),
    ],
)
def test_a_bare_value_is_typed_by_its_schema(schema, text, value):
    others = {"other": {"type": "object"}, "a/b c": {"anyOf": [{"type": "string"}]}}
    chat = Chat("qwen-xml", tools=[tool("f", {"x": schema, **others})])
    reply = chat.read(f"<function=f>\n<parameter=x>\n{text}\n</parameter>\n</function>")
    assert reply.tool_calls[0].arguments == json.dumps({"x": value})


@pytest.mark.parametrize(
    ("template", "keywords", "reply", "reasoning", "text"),
    [
        ("hermes", {}, "\n<think>\nHm, so.\n</think>\n\nYes <think>", "Hm, so.", "Yes <think>"),
        ("hermes", {}, " <thin air", "", " <thin air"),
        ("hermes", {}, "<think>\nHm </thi", "Hm </thi", ""),
        ("hermes", {"reasoning_effort": "none"}, "<think>a</think>", "", "<think>a</think>"),
        (OPENS_THINKING, {}, "Hm.\n</think>\n\nYes", "Hm.", "Yes"),
        (OPENS_THINKING, {}, "<think>Hm.</think>Yes", "Hm.", "Yes"),
        (OPENS_THINKING, {"reasoning_effort": "none"}, "Yes", "", "Yes"),
        ("mistral", {}, "[THINK]Hm.[/THINK]Yes", "Hm.", "Yes"),
        ("granite", {}, "<think>Hm.</think><response>Yes</response>", "Hm.", "Yes"),
        ("plain", {}, "<think>a</think>", "", "<think>a</think>"),
    ],
)
def test_reasoning(template, keywords, reply, reasoning, text):
    read = Chat(template, **keywords).read(reply)
    assert (read.reasoning, read.text) == (reasoning, text)


def test_a_call_in_reasoning_is_only_thought_of():
    reply = Chat("hermes", tools=TOOLS).read(f"<think>{CLOCK_CALL}</think>\n\n{CLOCK_CALL}")
    assert (reply.reasoning, reply.text, called(reply)) == (CLOCK_CALL, "", [("clock", {})])
    assert reply.num_reasoning_tokens == len(f">{CLOCK_CALL}</think>")


@pytest.mark.parametrize(
    ("begun", "reasoning", "text"), [("<think>So", " on", "Yes"), ("So", "", " on</think> Yes")]
)
def test_a_continued_message_may_be_in_its_reasoning(begun, reasoning, text):
    messages = [{"role": "assistant", "content": begun}]
    reply = Chat("hermes", messages, continue_final_message=True).read(" on</think> Yes")
    assert (reply.reasoning, reply.text) == (reasoning, text)


def parsed(plan, pieces):
    parser, reasoning, text, calls = ReplyParser(plan), "", "", {}
    for piece in [*pieces, None]:
        parser.push(piece or "", last=piece is None)
        thought, said, news = parser.take()
        reasoning, text = reasoning + thought, text + said
        for call in news:
            name, arguments = calls.get(call.index, (call.name, ""))
            calls[call.index] = name, arguments + call.arguments
    return reasoning, text, calls, parser.has_whole_calls


def as_read(chat, text):
    """With special markers as the parser gets them."""
    for token_id, stand_in in chat.job.reply.stand_ins.items():
        text = text.replace(chat.frontend.tokenizer.token_label(token_id), stand_in)
    return text


_NOISE = [" ", "\n", '"', "\\", "{", "}", "[", "]", ",", ";", "<", "</", "x", "<think>", "</think>"]
_NOISE += ["[THINK]", "[/THINK]", "<response>", "</response>", "</parameter>", "</tool_call>"]


@EVERY
@settings(deadline=None, derandomize=True, max_examples=40)
@given(data=st.data(), parallel=st.booleans())
def test_every_split_gives_the_same_result(template, data, parallel):
    """Replies are made of whole calls, scraps of calls and noise."""
    chat, calls = (
        Chat(template, tools=TOOLS, parallel_tool_calls=parallel),
        written(template, CALLS),
    )
    scraps = st.slices(len(calls)).map(lambda part: calls[part.start : part.stop])
    parts = data.draw(st.lists(st.just(calls) | scraps | st.sampled_from(_NOISE), max_size=6))
    text, plan = as_read(chat, "".join(parts)), chat.job.reply
    whole = parsed(plan, [text])
    assert parsed(plan, text) == whole
    for cut in range(data.draw(st.integers(0, 6)), len(text), 7):
        assert parsed(plan, [text[:cut], text[cut:]]) == whole


@EVERY
def test_one_reply_split_at_every_point(template):
    chat = Chat(template, tools=TOOLS)
    text, plan = as_read(chat, written(template, CALLS)), chat.job.reply
    whole = parsed(plan, [text])
    assert len(whole[2]) == 2
    assert all(parsed(plan, [text[:cut], text[cut:]]) == whole for cut in range(len(text)))


@pytest.mark.parametrize(
    ("template", "start", "repeated"),
    [
        ("hermes", "", " "),
        ("hermes", "a", " "),
        ("hermes", "", "<tool_call>"),
        ("hermes", "", CLOCK_CALL),
        ("hermes", "<think>", "</think\n"),
        ("hermes", '<tool_call>{"name": "', "a"),
        ("hermes", '<tool_call>{"arguments": ', "["),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": "', '\\"'),
        ("qwen-xml", "<function=weather><parameter=city>", "\n</paramete"),
        ("qwen-xml", "<function=weather><parameter=hours>", "1,"),
        ("llama3", "", "{"),
    ],
)
def test_work_is_linear_in_the_reply(template, start, repeated, monkeypatch):
    """Counted in lines run and in characters put before the scanner, as time would be noisy."""
    plan, feed = Chat(template, tools=TOOLS).job.reply, scanner.Scanner.feed
    work = 0

    def counted_feed(self, piece, last):
        nonlocal work
        feed(self, piece, last=last)
        work += len(self._text)

    def trace(*_):
        nonlocal work
        work += 1
        return trace

    def cost(count):
        before, tracer = work, sys.gettrace()
        sys.settrace(trace)
        try:
            parsed(plan, start + repeated * count)
        finally:
            sys.settrace(tracer)
        return work - before

    monkeypatch.setattr(scanner.Scanner, "feed", counted_feed)
    size = 400 // len(repeated)
    cost(1)
    assert cost(4 * size) < 4.1 * cost(size)
