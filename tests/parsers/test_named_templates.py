"""A tokenizer with a second chat template, which transformers picks when there are tools."""

import pytest
from transformers import AutoTokenizer

from hotshoe import SamplingParams
from hotshoe.frontend import Frontend
from hotshoe.messages import ModelInfo
from hotshoe.parsers import FORMATS
from hotshoe.testing import tiny_llama
from hotshoe.text.dialect import TAUGHT
from hotshoe.text.keywords import ChatKeywords
from tests.checkpoint.editing import edit_json
from tests.gguf.writing import checkpoint_of, converted, write
from tests.parsers.dialects import QUESTION, TEMPLATES, TOOLS, VOCAB_SIZE, history

NAMED = {"default": TEMPLATES["plain"], "tool_use": TEMPLATES["hermes"], "rag": "unused"}


def in_settings(folder, named=NAMED):
    listed = [{"name": name, "template": source} for name, source in named.items()]
    edit_json(folder / "tokenizer_config.json", chat_template=listed)
    return folder


def in_files(folder):
    AutoTokenizer.from_pretrained(in_settings(folder)).save_pretrained(folder)
    assert (folder / "additional_chat_templates/tool_use.jinja").exists()
    return folder


def in_gguf(folder):
    keys, tensors = converted(folder)
    keys["tokenizer.chat_template"] = NAMED["default"]
    keys["tokenizer.chat_template.tool_use"] = NAMED["tool_use"]
    in_settings(folder)  # For transformers alone.
    write(folder / "model.gguf", keys, tensors)
    return folder / "model.gguf"


def replaced_by_one_file(folder):
    (in_settings(folder) / "chat_template.jinja").write_text(TEMPLATES["llama3"])
    return folder


def chat_job(model, messages=QUESTION, tools=None, chat_template=None):
    info = ModelInfo(
        vocab_size=VOCAB_SIZE,
        max_model_len=10**6,
        eos_token_ids=(0,),
        sampling_defaults={},
        tokenizer=checkpoint_of(model).tokenizer,
    )
    frontend, options = Frontend(info, chat_template), ChatKeywords(tools=tools or []).options()
    job = frontend.chat_job(messages, SamplingParams(), options)
    assert frontend.chat_token_ids(messages, options) == job.token_ids
    return job


@pytest.mark.parametrize(
    ("store", "calls"),
    [
        (in_settings, "hermes"),
        (in_files, "hermes"),
        (in_gguf, "hermes"),
        (replaced_by_one_file, "llama3"),
    ],
)
def test_the_template_is_the_one_that_transformers_picks(tmp_path, store, calls):
    model = store(tiny_llama(tmp_path))
    oracle = AutoTokenizer.from_pretrained(tmp_path)
    for tools in None, TOOLS:
        job = chat_job(model, tools=tools)
        assert job.token_ids == oracle.apply_chat_template(
            QUESTION, tools=tools, add_generation_prompt=True, return_dict=False
        )
    assert job.reply.calls.signs == FORMATS[calls].signs


def test_a_template_that_is_given_replaces_both(tmp_path):
    model = in_settings(tiny_llama(tmp_path))
    job = chat_job(model, tools=TOOLS, chat_template=TEMPLATES["llama3"])
    assert job.reply.calls.signs == FORMATS["llama3"].signs


@pytest.mark.parametrize(
    "unfit",
    [
        "{{ tools | tojson }} Write 'Action:' and a list. " + NAMED["default"],
        "{{ raise_exception('too many') if tools | length > 1 }}" + NAMED["tool_use"],
    ],
    ids=["unknown format", "fails"],
)
def test_the_default_is_taught_what_the_other_cannot_do(tmp_path, unfit):
    messages = [*QUESTION, history([("clock", {})])]
    model = in_settings(tiny_llama(tmp_path), NAMED | {"tool_use": unfit})
    job = chat_job(model, messages, TOOLS)
    assert job.reply.calls == TAUGHT
    assert job.text == chat_job(model, messages, TOOLS, NAMED["default"]).text


def test_a_model_with_no_default_can_chat_with_tools(tmp_path):
    model = in_settings(tiny_llama(tmp_path), {"tool_use": NAMED["tool_use"]})
    assert chat_job(model, tools=TOOLS).reply.calls.signs == FORMATS["hermes"].signs
