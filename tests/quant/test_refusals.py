"""What must not load, and what is said about it."""

import re

import pytest
import torch

from hotshoe import LLM
from hotshoe.errors import CheckpointError
from hotshoe.testing import tiny_llama
from tests.checkpoint.editing import edit_json, edit_tensors, read_tensors
from tests.quant.checkpoints import UP, edit_quantization, opened, write_quantized
from tests.quant.makers import MAKERS

# safetensors' loader from bytes, which edits a checkpoint here, lacks the type of exponents.
every_maker = pytest.mark.parametrize("name", [name for name in MAKERS if "exponents" not in name])


def assert_refused(folder, message):
    with pytest.raises(CheckpointError, match=message):
        opened(folder).weight(f"{UP}.weight")


def parts_of(folder):
    return {name: t for name, t in read_tensors(folder).items() if name.startswith(UP)}


@every_maker
def test_each_missing_tensor_is_named(tmp_path, name):
    write_quantized(tmp_path, MAKERS[name])
    optional = ("weight_format", *(() if "act-order" in name else ("g_idx",)))
    for part, tensor in parts_of(tmp_path).items():
        if not part.endswith(optional):
            edit_tensors(tmp_path, {part: None})
            # Scales have more than one spelling.
            assert_refused(
                tmp_path, f"lacks ({re.escape(part.removesuffix('_inv'))}|.*input_scale)"
            )
            edit_tensors(tmp_path, {part: tensor})


@every_maker
def test_each_tensor_of_the_wrong_shape_or_type_is_refused(tmp_path, name):
    write_quantized(tmp_path, MAKERS[name])
    for part, tensor in parts_of(tmp_path).items():
        if part.endswith(("input_scale", "activation_scale", "weight_format")):
            continue
        flat = tensor.reshape(-1)
        for wrong in (flat[:0], flat.repeat(3), tensor[None, None, None], flat.to(torch.int16)):
            edit_tensors(tmp_path, {part: wrong.clone()})
            assert_refused(tmp_path, re.escape(part))
        edit_tensors(tmp_path, {part: tensor})


@pytest.mark.parametrize(
    ("name", "part", "value", "message"),
    [
        ("awq", "scales", torch.inf, "NaN or infinity"),
        ("nf4", "weight.absmax", torch.nan, "NaN or infinity"),
        ("fp8-block", "weight", torch.nan, "holds NaN"),
        ("fp8-block", "weight", -torch.nan, "holds NaN"),
        ("w4a8", "weight", 8, "beyond 4 bits"),
        ("autogptq-4-act-order", "g_idx", 2, "groups of 32"),
        ("llm-int8", "weight_format", 2, "tiled layout"),
        ("nf4", "weight.quant_state.bitsandbytes__nf4", 0, "cannot be read"),
    ],
)
def test_a_bad_value_is_refused(tmp_path, name, part, value, message):
    write_quantized(tmp_path, MAKERS[name])
    tensor = read_tensors(tmp_path)[f"{UP}.{part}"].clone()
    tensor.view(-1)[0] = value
    edit_tensors(tmp_path, {f"{UP}.{part}": tensor})
    assert_refused(tmp_path, message)


@pytest.mark.parametrize(
    ("name", "extra"),
    [
        ("awq", f"{UP}.weight"),
        ("awq", f"{UP}.bias"),
        ("awq", f"{UP}.g_idx"),
        ("awq", "model.layers.7.mlp.up_proj.scales"),
        ("nf4", f"{UP}.weight.nested_absmax"),
        ("fp8-channel", f"{UP}.weight_scale_inv"),
    ],
)
def test_a_tensor_with_no_place_fails_the_load(tmp_path, name, extra):
    write_quantized(tmp_path, MAKERS[name])
    edit_tensors(tmp_path, {extra: torch.ones(64)})
    with pytest.raises(CheckpointError, match="no place") as raised:
        LLM(tmp_path, kv_cache_memory=1 << 20, threads=1)
    assert extra.rpartition(".")[0] in str(raised.value)


def scheme(**weights):
    return {"config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}}}


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("awq", {"quant_method": "hqq"}, "'hqq' is not supported"),
        ("awq", {"version": "gemv"}, "gemv packing is not supported"),
        ("awq", {"version": "marlin"}, "marlin packing is not supported"),
        ("awq", {"backend": "llm-awq"}, "llm-awq packing is not supported"),
        ("awq", {"bits": 3}, "3-bit AWQ"),
        ("awq", {"group_size": 0}, "group_size must be"),
        ("awq", {"group_size": 16}, "qzeros has shape"),
        ("autogptq-2", {"is_marlin_format": True}, "marlin format is not supported"),
        ("autogptq-2", {"checkpoint_format": "bitblas"}, "bitblas format is not supported"),
        ("autogptq-2", {"rotation": "hadamard"}, "hadamard rotation"),
        ("autogptq-2", {"pack_dtype": "int16"}, "packed into int16"),
        ("autogptq-2", {"bits": 5}, "5-bit GPTQ"),
        ("autogptq-2", {"bits": "two"}, "not valid.*bits"),
        ("autogptq-2", {"bits": 4}, "at 4 bits do not fit qweight"),
        ("autogptq-2", {"dynamic": {"(": {}}}, "no regular expression"),
        ("autogptq-4-symmetric", {"checkpoint_format": "gptq_v2"}, "format gptq, not gptq_v2"),
        ("gptqmodel-4-v2-symmetric", {"checkpoint_format": "gptq"}, "format gptq_v2, not gptq"),
        ("fp8-block", {"fmt": "e5m2"}, "e5m2 is not supported"),
        ("fp8-block", {"weight_block_size": [32, 32]}, "weight_scale_inv has shape"),
        ("w4a16", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "24-bitmask sparsity"),
        ("w4a16", {"transform_config": {"config_groups": {"u": {}}}}, "transforms"),
        ("w4a16", scheme() | {"format": "nvfp4-pack-quantized"}, "nvfp4-pack-quantized format"),
        ("w4a16", scheme() | {"format": "marlin-24"}, "marlin-24 format"),
        ("w4a16", scheme(num_bits=4, type="float"), "4-bit float"),
        ("w4a16", scheme(strategy="tensor_group", group_size=16), "tensor_group strategy"),
        ("w4a16", {"ignore": ["re:.*up_proj"]}, "leaves it out"),
    ],
)
def test_a_config_that_cannot_run_is_refused_by_name(tmp_path, name, changes, message):
    write_quantized(tmp_path, MAKERS[name])
    edit_quantization(tmp_path, **changes)
    assert_refused(tmp_path, message)


@pytest.mark.parametrize("flag", ["gptq", "int4", "fp8"])
def test_a_flag_that_is_not_what_is_stored(tmp_path, flag):
    write_quantized(tmp_path, MAKERS["awq"])
    with pytest.raises(CheckpointError, match=f"as awq, and cannot be run as {flag}: drop"):
        opened(tmp_path, flag)


def test_a_stored_format_cannot_be_applied_at_load(tiny_model):
    with pytest.raises(CheckpointError, match=r"not stored as awq.*int8, fp8, int4, nf4"):
        opened(tiny_model, "awq")


def test_a_quantization_config_over_dense_weights(tmp_path):
    edit_json(tiny_llama(tmp_path) / "config.json", quantization_config=MAKERS["awq"].config)
    with pytest.raises(CheckpointError, match="no tensor is stored that way"):
        LLM(tmp_path)
