"""Uses of `hotshoe.layers` that a plugin may make, and no built-in family does."""

from dataclasses import replace

import pytest
import torch

from hotshoe.layers import Residual, Rope, SparseMlp
from hotshoe.models.families import FAMILIES
from hotshoe.models.llama import Llama
from hotshoe.testing import tiny_llama
from tests.checkpoint.editing import edit_tensors, read_tensors
from tests.models.test_llama import score, values


@pytest.fixture
def score_as(monkeypatch, tmp_path):
    def run(family):
        monkeypatch.setitem(FAMILIES, "llama", family.read)
        return score(tmp_path)

    return run


class StillRope(Rope, frozen=True, kw_only=True):
    def bind(self, context, num_positions):
        return lambda x, positions, rows: None


class WithStillRope(Llama, kw_only=True):
    def rope(self, index):
        return StillRope(head_size=self.head_size, max_position_embeddings=512)


class WithoutRope(Llama, kw_only=True):
    def rope(self, index):
        return None


def test_a_rope_may_bind_itself(tmp_path, score_as):
    tiny_llama(tmp_path)
    assert score_as(WithStillRope) == score_as(WithoutRope)


class NormAfterMlp(Llama, kw_only=True):
    def residuals(self, name):
        attention, mlp = super().residuals(name)
        return attention, Residual(result=mlp.before)


class BareMlp(Llama, kw_only=True):
    def architecture(self):
        return replace(super().architecture(), ignored=["*post_attention_layernorm*"])

    def residuals(self, name):
        return super().residuals(name)[0], Residual()


@pytest.mark.parametrize("dense", [NormAfterMlp, BareMlp])
def test_experts_need_no_norm_before_them(tmp_path, score_as, dense):
    class OneExpert(dense, kw_only=True):
        def mlp(self, name, index):
            sizes = {"width": 120, "inner_width": 172, "num_experts": 1, "num_active": 1}
            return SparseMlp(name=name, activation="silu", renormalize=True, **sizes)

    tensors = read_tensors(tiny_llama(tmp_path, num_hidden_layers=1))
    expected_ids, expected = score_as(dense)
    moved = {name.replace("mlp.", "mlp.experts.0."): tensor for name, tensor in tensors.items()}
    router = {"model.layers.0.mlp.gate.weight": torch.ones(1, 120)}
    edit_tensors(tmp_path, dict.fromkeys(tensors) | moved | router)
    token_ids, reported = score_as(OneExpert)
    assert token_ids == expected_ids
    torch.testing.assert_close(values(reported), values(expected), rtol=0, atol=5e-4)
