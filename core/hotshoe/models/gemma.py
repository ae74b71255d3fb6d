"""Gemma 2 and Gemma 3: norms on both sides of each branch, and windows in most layers."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import msgspec

from hotshoe.layers import (
    Amount,
    Architecture,
    Depth,
    Embeddings,
    Head,
    Positive,
    Residual,
    Rope,
    SelfAttention,
    StoredNorm,
    read_config,
)
from hotshoe.models.llama import WindowedLlama


class Gemma2(WindowedLlama, kw_only=True):
    # Multimodal configs leave out any size that is at its default.
    vocab_size: Positive = 256000
    hidden_size: Positive = 2304
    intermediate_size: Positive = 9216
    num_hidden_layers: Depth = 26
    num_attention_heads: Positive = 8
    num_key_value_heads: Positive | None = 4
    head_dim: Positive | None = 256
    hidden_act: str = msgspec.field(default="gelu_pytorch_tanh", name="hidden_activation")
    tie_word_embeddings: bool = True
    max_position_embeddings: Positive = 8192
    sliding_window: Positive | None = 4096
    query_pre_attn_scalar: Amount = 256.0
    attn_logit_softcapping: Amount | None = 50.0
    final_logit_softcapping: Amount | None = 30.0
    use_bidirectional_attention: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.use_bidirectional_attention:
            raise ValueError("use_bidirectional_attention makes it an encoder, not a decoder")

    def slides_by_default(self, index: int) -> bool:
        return index % 2 == 0

    def embeddings(self) -> Embeddings:
        return replace(super().embeddings(), scale=self.hidden_size**0.5)

    def head(self) -> Head:
        return replace(super().head(), soft_cap=self.final_logit_softcapping)

    def norm(self, name: str, size: int) -> StoredNorm:
        return replace(super().norm(name, size), offset=1)

    def residuals(self, name: str) -> tuple[Residual, Residual]:
        places = ("input", "post_attention", "pre_feedforward", "post_feedforward")
        norms = [self.norm(f"{name}.{place}_layernorm", self.hidden_size) for place in places]
        return Residual(norms[0], norms[1]), Residual(norms[2], norms[3])

    def attention(self, name: str, index: int) -> SelfAttention:
        scale, cap = self.query_pre_attn_scalar**-0.5, self.attn_logit_softcapping
        return replace(super().attention(name, index), scale=scale, soft_cap=cap)


class Gemma3(Gemma2, kw_only=True):
    vocab_size: Positive = 262208
    max_position_embeddings: Positive = 131072
    final_logit_softcapping: Amount | None = None
    sliding_window_pattern: Positive = 6
    rope_theta: float = 1e6
    rope_local_base_freq: float = 1e4
    rope_parameters: dict[str, dict[str, Any] | None] = msgspec.field(default_factory=dict)

    def slides_by_default(self, index: int) -> bool:
        return (index + 1) % self.sliding_window_pattern != 0

    def attention(self, name: str, index: int) -> SelfAttention:
        attention = super().attention(name, index)
        return replace(attention, head_norms=self.head_norms(name), soft_cap=None)

    def rope(self, index: int) -> Rope:
        if self.slides(index):
            local = self.rope_parameters.get("sliding_attention") or {}
            return self.rope_from(local, rope_theta=self.rope_local_base_freq)
        scaling = self.rope_parameters.get("full_attention") or {}
        return self.rope_from(scaling | self.rope_scaling)


class _Multimodal(msgspec.Struct):
    text_config: dict[str, Any] = {}


def gemma3_text_tower(config: Mapping[str, Any]) -> Architecture:
    text = Gemma3.read(read_config(config, _Multimodal).text_config)
    return replace(
        text,
        aliases={
            "model.": ["language_model.model.", "model.language_model."],
            "lm_head.": ["language_model.lm_head."],
        },
        ignored=[*text.ignored, "*vision_tower.*", "*multi_modal_projector.*"],
    )
