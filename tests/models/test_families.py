"""Each family's logits against transformers'. The text is longer than any window or chunk."""

import json
import os
import random

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks import families
from hotshoe.bench.limits import ModelCost
from hotshoe.models.families import FAMILIES
from hotshoe.testing import TINY_FAMILIES, tiny_model
from hotshoe_cpu.device import CpuDevice
from tests.checkpoint.editing import edit_tensors, read_tensors
from tests.engine.harness import numbers, open_engine, request, run, tokens
from tests.models.baichuan import baichuan2
from tests.models.test_llama import (
    LINEAR,
    TEXT,
    YARN,
    assert_same_logits,
    oracle,
    pick,
    score,
    values,
)

LONGROPE = {
    "original_max_position_embeddings": 64,
    "rope_scaling": {
        "type": "longrope",
        "short_factor": [1 + i / 10 for i in range(10)],
        "long_factor": [1.5 + i for i in range(10)],
    },
}
WINDOWS = {"use_sliding_window": True, "sliding_window": 37}
BAICHUAN_13B = {"omit": ["max_position_embeddings"], "model_max_length": 512}

VARIANTS = {
    **{family: {} for family in TINY_FAMILIES if family not in ("llama", "baichuan")},
    "gemma2, own scale": {"query_pre_attn_scalar": 11, "attention_bias": True},
    "gemma2, null caps": {"attn_logit_softcapping": None, "final_logit_softcapping": None},
    "gemma2, default caps": {"omit": ["attn_logit_softcapping", "final_logit_softcapping"]},
    "gemma3_text, scaled": {"rope_scaling": LINEAR, "final_logit_softcapping": 4.0},
    "gemma3_text, default ropes": {"omit": ["rope_theta", "rope_local_base_freq"]},
    "gemma3_text, rope_parameters": {
        "omit": ["rope_theta", "rope_local_base_freq", "sliding_window_pattern"],
        "layer_types": ["full_attention", "sliding_attention", "sliding_attention"],
        "rope_parameters": {
            "full_attention": LINEAR | {"rope_theta": 900.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 70.0},
        },
    },
    "gpt2, untied": {"tie_word_embeddings": False, "n_inner": 172, "activation_function": "gelu"},
    "gpt2, scaled by layer": {"scale_attn_by_inverse_layer_idx": True},
    "gpt2, unscaled": {"scale_attn_weights": False},
    "gpt_neox, in series": {"use_parallel_residual": False, "attention_bias": False},
    "gpt_neox, whole heads": {"rotary_pct": 1.0, "rotary_emb_base": 70, "hidden_act": "gelu_fast"},
    "gpt_neox, rope_parameters": {
        "omit": ["rotary_pct"],
        "rope_parameters": LINEAR | {"rope_theta": 70.0, "partial_rotary_factor": 0.5},
    },
    "granite, biases": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "mistral, longrope": LONGROPE,
    "mistral, ministral": {
        "model_type": "ministral",
        "architectures": ["MinistralForCausalLM"],
        "head_dim": 20,
        "layer_types": ["full_attention", "sliding_attention"],
    },
    "mistral, null window": {"sliding_window": None, "head_dim": 34},
    "mixtral, window": {"sliding_window": 37, "omit": ["rope_theta", "num_local_experts"]},
    "opt, 350m": {"do_layer_norm_before": False, "word_embed_proj_dim": 52},
    "opt, plain": {"enable_bias": False, "layer_norm_elementwise_affine": False},
    "opt, no final norm": {"_remove_final_layer_norm": True, "activation_function": "gelu"},
    "phi3, window": {"sliding_window": 37, "partial_rotary_factor": 0.7},
    "phi3, longrope": LONGROPE,
    "qwen2, unused window": {"sliding_window": 37, "max_window_layers": 0},
    "qwen2, later windows": WINDOWS | {"max_window_layers": 1},
    "qwen3, layer_types": WINDOWS | {"layer_types": ["sliding_attention", "full_attention"]},
    "qwen3, yarn": {"rope_scaling": YARN, "max_position_embeddings": 128, "attention_bias": True},
    "qwen3_moe, raw shares": WINDOWS | {"omit": ["norm_topk_prob", "head_dim"]},
    "qwen3_moe, dense layers": {
        "num_hidden_layers": 4,
        "decoder_sparse_step": 2,
        "mlp_only_layers": [3],
    },
    "starcoder2, no biases": {"use_bias": False, "sliding_window": None},
}
REAL = ["EleutherAI/pythia-70m", *os.environ.get("HOTSHOE_TEST_MODELS", "").split()]


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_tiny_model_has_the_same_logits(tmp_path, variant):
    assert_same_logits(tiny_model(tmp_path, variant.partition(",")[0], **VARIANTS[variant]))


def test_every_family_has_a_tiny_model():
    others = {"gemma3", "ministral", "bert", "roberta", "xlm-roberta", "qwen2_vl", "qwen2_5_vl"}
    assert {*TINY_FAMILIES, *others} == set(FAMILIES)


@pytest.mark.parametrize("options", [{}, BAICHUAN_13B], ids=["7B", "13B"])
def test_baichuan2_follows_its_paper(tmp_path, options):
    token_ids, reported = score(tiny_model(tmp_path, "baichuan", **options))
    expected = pick(baichuan2(tmp_path, token_ids, alibi=bool(options)), reported)
    torch.testing.assert_close(values(reported), expected, rtol=0, atol=5e-4)


@pytest.mark.parametrize(
    ("sizes", "alibi", "unit_rows"),
    [
        ({"hidden_size": 5120, "vocab_size": 125696, "max_position_embeddings": 4096}, True, True),
        ({"hidden_size": 4096, "vocab_size": 64000}, False, False),
    ],
)
def test_released_baichuans_are_known_by_their_sizes(sizes, alibi, unit_rows):
    rest = {"intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 8}
    model = FAMILIES["baichuan"](sizes | rest)
    assert (model.trunk.layers[0].attention.alibi, model.head.linear.unit_rows) == (
        alibi,
        unit_rows,
    )
    assert model.num_positions == 4096


@pytest.mark.parametrize("overlapped", [False, True])
def test_longrope_follows_each_sequences_own_length(tmp_path, overlapped, monkeypatch):
    monkeypatch.setattr(CpuDevice, "asynchronous", overlapped)
    tiny_model(tmp_path, "phi3", **LONGROPE)
    # They share a prefix. One stays short, one grows past 64 tokens, and one starts beyond.
    stem = random.Random(0).choices(range(256), k=70)
    prompts = [stem[:40], stem[:60], stem]
    params = {"temperature": 0, "ignore_eos": True, "max_tokens": 10}
    with open_engine(tmp_path) as engine:
        outputs = run(engine, [request(i, each, **params) for i, each in enumerate(prompts)])
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    for index, prompt in enumerate(prompts):
        token_ids = list(prompt)
        for _ in range(10):
            token_ids.append(int(model(torch.tensor([token_ids])).logits[0, -1, :259].argmax()))
        assert prompt + tokens(outputs[index, 0]) == token_ids


def test_the_text_tower_of_a_multimodal_gemma3(tmp_path):
    text = tiny_model(tmp_path / "text", "gemma3_text")
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = AutoConfig.for_model(
        "gemma3",
        text_config=json.loads((text / "config.json").read_text()),
        vision_config=vision | {"num_attention_heads": 2, "image_size": 28, "patch_size": 14},
        mm_tokens_per_image=4,
    )
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    tower = {name.removeprefix("model."): t for name, t in read_tensors(text).items()}
    model.model.language_model.load_state_dict(tower)
    whole = tiny_model(tmp_path / "whole", "gemma3_text")
    for as_released in (True, False):
        model.save_pretrained(whole, save_original_format=as_released)
        assert any("vision_tower" in name for name in read_tensors(whole))
        assert_same_logits(whole)


@pytest.mark.parametrize(("family", "prefix"), [("gpt2", "transformer."), ("opt", "model.")])
def test_a_trunk_that_was_saved_without_its_prefix(tmp_path, family, prefix):
    expected = score(tiny_model(tmp_path, family))
    tensors = read_tensors(tmp_path)
    renamed = {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}
    edit_tensors(tmp_path, dict.fromkeys(tensors) | renamed)
    assert score(tmp_path) == expected


@pytest.mark.parametrize("family", TINY_FAMILIES)
def test_a_family_replays_whole_and_is_batch_invariant(tmp_path, family):
    options = {"opt": VARIANTS["opt, 350m"], "baichuan": BAICHUAN_13B}.get(family, {})
    tiny_model(tmp_path, family, dtype=torch.bfloat16, **options)
    rng = random.Random(0)
    requests = [
        request(length, rng.choices(range(256), k=length), temperature=0, max_tokens=5, logprobs=3)
        for length in (3, 70, 300)
    ]
    with open_engine(tmp_path, threads=1, kv_cache_memory=1 << 24, enforce_eager=True) as engine:
        alone = numbers({k: v for each in requests for k, v in run(engine, [each]).items()})
    options = {"threads": 2, "kv_cache_memory": 1 << 24, "max_num_batched_tokens": 23}
    with open_engine(tmp_path, **options) as engine:
        assert engine.model.runner.replay.breaks == []
        assert numbers(run(engine, requests)) == alone


@pytest.mark.parametrize("family", ["gemma3_text", "gpt_neox", "granite"])
def test_the_reference_runs_a_family(tmp_path, family):
    assert_same_logits(tiny_model(tmp_path, family), force={"platform": "reference"})


def test_the_benchmark_counts_each_weight_once():
    costs = {name: families.cost_of(model.config()) for name, model in families.MODELS.items()}
    tied = families.MODELS[families.BASELINE].config()
    tied |= {"tie_word_embeddings": True, "sliding_window": None}
    assert costs[families.BASELINE].num_weights == ModelCost.from_config(tied, 16).num_weights
    assert {model.family for model in families.MODELS.values()} == set(TINY_FAMILIES)


@pytest.mark.parametrize("name", REAL)
def test_a_real_model_has_the_same_logits(name):
    token_ids, reported = score(name, dtype="float32", max_model_len=128)
    assert token_ids[:-8] == AutoTokenizer.from_pretrained(name).encode(TEXT)
    error = (values(reported) - pick(oracle(name, token_ids), reported)).abs()
    # Pythia's activations are so large that transformers' own float32 is this far from float64.
    assert error.max() < 0.02
