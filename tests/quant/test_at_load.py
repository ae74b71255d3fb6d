"""Quantizing dense weights as they load."""

import subprocess
import sys

import pytest
import torch

from hotshoe.errors import CheckpointError
from hotshoe.testing import tiny_llama
from hotshoe_quant.at_load import METHODS
from tests.checkpoint.editing import edit_tensors, read_tensors
from tests.quant.checkpoints import UP, assert_logprobs_match, opened

# Root mean square, on normal weights. Without their search, int4 has 0.086 and nf4 0.087.
LARGEST_ERRORS = {"int8": 0.0056, "int4": 0.082, "fp8": 0.025, "nf4": 0.084}
LAYOUTS = {"int8": "int8", "int4": "int4", "fp8": "float8", "nf4": "codebook4"}

every_method = pytest.mark.parametrize("method", METHODS)
searching = pytest.mark.parametrize("method", ["int4", "nf4"])


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@every_method
@pytest.mark.parametrize("magnitude", [1e-12, 1, 1e12])
def test_the_error_is_small_at_any_magnitude(method, magnitude):
    matrix = noise(1200, 300)  # Two chunks, and a short last group.
    restored = METHODS[method](matrix * magnitude).dequantize(torch.float32) / magnitude
    assert (restored - matrix).square().mean().sqrt() < LARGEST_ERRORS[method]


@every_method
def test_zeros_stay_zeros_and_the_source_is_untouched(method):
    matrix = noise(4, 64)
    matrix[1], matrix[2, 5] = 0, 0
    before = matrix.clone()
    restored = METHODS[method](matrix).dequantize(torch.float32)
    assert not restored[before == 0].any()
    assert matrix.equal(before)


@searching
@pytest.mark.parametrize(
    ("witness", "layer"), [("self_attn.v", "self_attn.q"), ("mlp.up", "mlp.gate")]
)
def test_columns_that_training_shrank_are_rounded_finely(tmp_path, method, witness, layer):
    witness, layer = (f"model.layers.0.{each}_proj.weight" for each in (witness, layer))
    stored, marked = read_tensors(tiny_llama(tmp_path)), [5, 70, 110]
    shrunk = stored[witness].clone()
    shrunk[:, marked] /= 5
    matrix = stored[layer].float().clone()
    edit_tensors(tmp_path, {witness: shrunk})
    weighed, plain = (
        (weight.dequantize(torch.float32) - matrix).square().mean(0)
        for weight in (opened(tmp_path, method).weight(layer), METHODS[method](matrix))
    )
    assert weighed[marked].mean() < 0.2 * plain[marked].mean()
    assert weighed.mean() < 1.6 * plain.mean()


@searching
def test_a_witness_of_zeros_marks_nothing(tmp_path, method):
    edit_tensors(tiny_llama(tmp_path), {f"{UP}.weight": torch.zeros(172, 120)})
    name = "model.layers.0.mlp.gate_proj.weight"
    plain = METHODS[method](read_tensors(tmp_path)[name]).dequantize(torch.float32)
    assert opened(tmp_path, method).weight(name).dequantize(torch.float32).equal(plain)


@searching
def test_rounding_depends_on_neither_the_rows_nor_the_threads(tmp_path, method):
    sizes = {"hidden_size": 120, "intermediate_size": 2500, "num_hidden_layers": 1}
    checkpoint, name = opened(tiny_llama(tmp_path, **sizes), method), f"{UP}.weight"
    whole, usual = checkpoint.weight(name).dequantize(torch.float32), torch.get_num_threads()
    try:
        for num_threads, rows in ((1, slice(0, 2500)), (3, slice(7, 2401)), (1, slice(9, 10))):
            torch.set_num_threads(num_threads)
            part = checkpoint.prepare(name, checkpoint.unprepared.weight(name).select_rows(rows))
            assert part.dequantize(torch.float32).equal(whole[rows])
    finally:
        torch.set_num_threads(usual)


@every_method
@pytest.mark.parametrize("tied", [False, True])
def test_logprobs_are_those_of_the_rounded_weights(tmp_path, method, tied):
    config = {"tie_word_embeddings": tied}
    checkpoint = opened(tiny_llama(tmp_path, **config), method)
    matrices = [name for name, tensor in read_tensors(tmp_path).items() if tensor.dim() == 2]
    weights = {name: checkpoint.weight(name) for name in matrices}
    for name, weight in weights.items():
        assert weight.describe() == (LAYOUTS[method] if "_proj" in name else "int8")
    rounded = {name: weight.dequantize(torch.float32) for name, weight in weights.items()}
    assert_logprobs_match(tmp_path, rounded, config, quantization=method)


@every_method
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_a_weight_that_is_not_finite_is_refused(tmp_path, method, value):
    matrix = noise(172, 120)
    matrix[3, 40] = value
    edit_tensors(tiny_llama(tmp_path), {f"{UP}.weight": matrix})
    with pytest.raises(CheckpointError, match=r"up_proj\.weight holds NaN or infinity"):
        opened(tmp_path, method).weight(f"{UP}.weight")


def test_quantized_weights_are_not_quantized_again(tmp_path):
    edit_tensors(tiny_llama(tmp_path), {f"{UP}.weight": noise(172, 120).to(torch.float8_e4m3fn)})
    with pytest.raises(CheckpointError, match="already quantized"):
        opened(tmp_path, "int4").weight(f"{UP}.weight")


def test_importing_the_plugin_does_not_load_torch():
    code = "import sys, hotshoe_quant; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
