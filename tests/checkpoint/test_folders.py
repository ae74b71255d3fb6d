import json

import pytest
import torch

from hotshoe import LLM, SamplingParams
from hotshoe.checkpoint import open_checkpoint, plugin
from hotshoe.config import EngineConfig
from hotshoe.errors import CheckpointError, HotshoeError
from hotshoe.host import Host
from hotshoe.testing import tiny_llama
from tests.checkpoint.editing import edit_json, edit_tensors, read_tensors, shard
from tests.host.fakes import host_of

LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 123456\n"
UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def folder(tmp_path):
    return tiny_llama(tmp_path / "my modèl")


def generate(model, **params):
    with LLM(model, kv_cache_memory=1 << 20, threads=1) as llm:
        return llm.generate("Hello", SamplingParams(temperature=0, **params))[0].outputs[0]


def checkpoint_of(folder):
    return open_checkpoint(Host.discover(), EngineConfig(model=str(folder)))


def with_bom_and_crlf(folder):
    for path in folder.glob("*.json"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))


def sharded_beside_a_stray_file(folder):
    shard(folder)
    (folder / "consolidated.safetensors").write_text("not in the index")


def sharded_without_an_index(folder):
    shard(folder)
    (folder / "model.safetensors.index.json").unlink()


def as_symbolic_links(folder):
    for path in list(folder.iterdir()):
        path.symlink_to(path.rename(folder.parent / f"blob-{path.stem}"))


def with_stored_rotary_frequencies(folder):
    edit_tensors(folder, {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(10)})


def without_the_optional_files(folder):
    (folder / "generation_config.json").unlink()
    (folder / "tokenizer_config.json").unlink()


@pytest.mark.parametrize(
    "store",
    [
        shard,
        sharded_beside_a_stray_file,
        sharded_without_an_index,
        with_bom_and_crlf,
        as_symbolic_links,
        with_stored_rotary_frequencies,
        without_the_optional_files,
    ],
)
def test_how_a_model_is_stored_does_not_change_it(folder, store):
    expected = generate(folder, logprobs=0)
    store(folder)
    assert generate(folder, logprobs=0) == expected


def test_a_missing_shard_is_named(folder):
    missing = shard(folder)[1]
    missing.unlink()
    with pytest.raises(CheckpointError, match=f"lacks {missing.name}"):
        generate(folder)


@pytest.mark.parametrize("index", [{}, {"weight_map": []}, {"weight_map": {"a": 1, "b": "c"}}])
def test_a_damaged_index_is_named(folder, index):
    shard(folder)
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(CheckpointError, match=r"model\.safetensors\.index\.json"):
        generate(folder)


def test_a_tensor_in_two_files_is_refused(folder):
    sharded_without_an_index(folder)
    first = folder / "model-00001-of-00003.safetensors"
    (folder / "older.safetensors").write_bytes(first.read_bytes())
    with pytest.raises(CheckpointError, match=rf"both {first.name} and older\.safetensors"):
        generate(folder)


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json", "config.json"])
def test_a_git_lfs_pointer_is_named(folder, name):
    (folder / name).write_text(LFS_POINTER)
    with pytest.raises(CheckpointError, match=f"{name} is a Git LFS pointer.*git lfs pull"):
        generate(folder)


@pytest.mark.parametrize("length", [0, 5, 100, -1])
def test_truncated_weights_are_named(folder, length):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(CheckpointError, match=r"model\.safetensors is truncated"):
        generate(folder)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", b'{"model_type": "lla', r"config\.json .* not valid JSON"),
        ("config.json", b"[]", "must hold a JSON object"),
        ("config.json", "{}".encode("utf-16"), r"config\.json as UTF-8"),
        ("config.json", None, r"no config\.json"),
        ("tokenizer.json", b'{"model": {', "tokenizer is damaged"),
        ("tokenizer_config.json", b'{"chat_template": 5}', r"not valid .*\$\.chat_template"),
        ("tokenizer_config.json", b'{"chat_template": [{"template": ""}]}', "not valid .*`name`"),
        ("tokenizer_config.json", b'{"eos_token": {"id": 1}}', "not valid .*`content`"),
        ("tokenizer.json", None, r"no tokenizer\.json"),
        ("model.safetensors", None, r"no \.safetensors file"),
    ],
)
def test_a_bad_or_absent_file_is_named(folder, name, content, message):
    (folder / name).unlink()
    if content:
        (folder / name).write_bytes(content)
    with pytest.raises(CheckpointError, match=message):
        generate(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({UP: None}, f"lacks {UP}"),
        ({"lm_head.weight": None}, r"lacks lm_head\.weight"),
        ({"model.layers.0.self_attn.q_proj.bias": torch.ones(120)}, r"no place .*q_proj\.bias"),
        ({UP: torch.ones(120, 172)}, rf"{UP} has shape \[120, 172\].*calls for \[172, 120\]"),
        ({UP: torch.ones(172 * 120)}, rf"{UP} has shape \[20640\]"),
        ({"model.norm.weight": torch.ones(1, 120)}, r"model\.norm\.weight has shape \[1, 120\]"),
        ({UP: torch.ones(172, 120, dtype=torch.int8)}, f"{UP} is stored as torch.int8"),
    ],
)
def test_every_tensor_is_accounted_for(folder, changes, message):
    edit_tensors(folder, changes)
    with pytest.raises(CheckpointError, match=message):
        generate(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, r"'mamba'.*families are: llama, baichuan, .*starcoder2"),
        ({"quantization_config": "gptq"}, "must be a JSON object"),
        ({"num_hidden_layers": 1}, r"no place .*model\.layers\.1"),
        ({"hidden_size": None}, "hidden_size"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"num_key_value_heads": 4}, "must divide"),
        ({"num_hidden_layers": 2**40}, "num_hidden_layers"),
        ({"hidden_act": "mish"}, "activation is 'mish', and must be one of silu"),
        ({"head_dim": 21}, "even head size, not 21"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 4}}, "'dynamic' is not supported"),
        (
            {"rope_scaling": {"type": "longrope", "short_factor": [1], "long_factor": [2]}},
            "10 items",
        ),
        ({"model_type": "mistral", "layer_types": ["full_attention"]}, "layer_types"),
        ({"model_type": "qwen3", "layer_types": ["linear_attention"] * 2}, "layer_types"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "an encoder"),
        ({"model_type": "gpt2", "n_embd": 120, "n_head": 7}, "must divide the hidden size"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 4}}, "low_freq_factor"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 0}}, "factor"),
        ({"rope_scaling": "linear"}, "rope_scaling"),
        ({"rope_theta": 0}, "rope_theta"),
    ],
)
def test_a_config_that_cannot_run_is_refused(folder, changes, message):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(HotshoeError, match=message):
        generate(folder)


@pytest.mark.parametrize(("stored", "flag"), [({"quant_method": "gptq"}, None), (None, "int8")])
def test_quantization_names_its_plugin_when_that_is_absent(folder, stored, flag):
    edit_json(folder / "config.json", quantization_config=stored)
    with pytest.raises(CheckpointError, match=r"hotshoe-quant.*pip install \./plugins/quant"):
        open_checkpoint(
            host_of(safetensors=plugin), EngineConfig(model=str(folder), quantization=flag)
        )


def test_a_path_that_does_not_exist_is_named(tmp_path):
    with pytest.raises(CheckpointError, match="absent' does not exist"):
        generate(tmp_path / "absent")


@pytest.mark.parametrize(
    ("path", "message"),
    [("~no-such-user/model", "does not exist"), (f"/{'a' * 300}", "cannot read .*too long")],
    ids=["user", "length"],
)
@pytest.mark.parametrize("tag", ["", ":Q4_0"])
def test_a_path_that_cannot_be_looked_up_is_named(path, tag, message):
    with pytest.raises(CheckpointError, match=message):
        checkpoint_of(path + tag)


@pytest.mark.parametrize(
    ("config", "is_read"),
    [
        ({"tie_word_embeddings": True}, False),
        ({"tie_word_embeddings": False}, True),
        ({"omit": ["tie_word_embeddings"]}, True),
    ],
)
def test_a_stored_copy_of_a_tied_table_is_not_loaded(tmp_path, config, is_read):
    tensors = read_tensors(tiny_llama(tmp_path, tie_word_embeddings=True))
    expected = generate(tmp_path, logprobs=0)
    head = {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}
    edit_tensors(tiny_llama(tmp_path, **config), tensors | head)
    shard(tmp_path)
    assert ("lm_head.weight" in checkpoint_of(tmp_path).names) == is_read
    assert generate(tmp_path, logprobs=0) == expected


def test_a_folder_has_no_revisions(folder):
    with pytest.raises(CheckpointError, match="no revisions"):
        LLM(folder, revision="main")


@pytest.mark.parametrize("file", ["config.json", "generation_config.json", "tokenizer_config.json"])
def test_an_eos_id_in_any_file_stops_a_reply(folder, file):
    if file == "tokenizer_config.json":
        edit_json(folder / file, eos_token={"content": "<|endoftext|>"})
    else:
        edit_json(folder / file, eos_token_id=[257, 256])
    for token_id, reason in [(256, "stop"), (258, "stop"), (65, "length")]:
        assert generate(folder, logit_bias={token_id: 100}).finish_reason == reason


def test_the_dtype_is_that_of_most_weights_whatever_the_config_says(tmp_path):
    folder = tiny_llama(tmp_path, dtype=torch.float16, torch_dtype="bfloat16")
    edit_tensors(folder, {"model.norm.weight": torch.ones(120)})
    assert checkpoint_of(folder).dtype == torch.float16


def test_the_chat_template_is_found_in_each_of_its_places(folder):
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]
    edit_json(folder / "tokenizer_config.json", chat_template=named)
    assert checkpoint_of(folder).tokenizer.chat_template == "plain"
    (folder / "chat_template.jinja").write_text("from its own file")
    assert checkpoint_of(folder).tokenizer.chat_template == "from its own file"
