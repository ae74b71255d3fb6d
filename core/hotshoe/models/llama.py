"""Llama, and the models that reuse it, such as SmolLM and TinyLlama.

Families that resemble it are subclasses, which replace the parts that differ.
"""

from dataclasses import replace
from typing import Any, Literal

import msgspec

from hotshoe.layers import (
    Architecture,
    DenseMlp,
    Depth,
    Embeddings,
    Family,
    Head,
    Layer,
    Mlp,
    Positive,
    Residual,
    Rope,
    SelfAttention,
    StoredLinear,
    StoredNorm,
    Trunk,
    activation_named,
    read_rope,
)
from hotshoe.spec import Gate


class Llama(Family, kw_only=True):
    vocab_size: Positive
    hidden_size: Positive
    intermediate_size: Positive
    num_hidden_layers: Depth
    num_attention_heads: Positive
    num_key_value_heads: Positive | None = None
    head_dim: Positive | None = None
    hidden_act: str = "silu"
    rms_norm_eps: float = 1e-6
    attention_bias: bool | None = None
    """Unless the config says, a layer has a bias if one is stored. So too for `mlp_bias`."""
    mlp_bias: bool | None = None
    tie_word_embeddings: bool = False
    max_position_embeddings: Positive = 2048
    original_max_position_embeddings: Positive | None = None
    """Phi-3 and models made from it keep it here, and not with the rope scaling."""
    rope_theta: float = 10000.0
    rope_scaling: dict[str, Any] = msgspec.field(default_factory=dict)
    rope_parameters: dict[str, Any] = msgspec.field(default_factory=dict)

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def qkv_sizes(self) -> tuple[int, int, int]:
        key_width = (self.num_key_value_heads or self.num_attention_heads) * self.head_size
        return self.num_attention_heads * self.head_size, key_width, key_width

    def architecture(self) -> Architecture:
        layers = [self.layer(f"model.layers.{i}", i) for i in range(self.num_hidden_layers)]
        lengths = [layer.attention.rope.num_positions for layer in layers if layer.attention.rope]
        return Architecture(
            embeddings=self.embeddings(),
            trunk=Trunk(layers, self.norm("model.norm", self.hidden_size)),
            head=self.head(),
            num_positions=max(lengths, default=self.max_position_embeddings),
            aliases={"model.": [""]},
            ignored=["*.rotary_emb.inv_freq"],
        )

    def embeddings(self) -> Embeddings:
        return Embeddings("model.embed_tokens", self.vocab_size, self.hidden_size)

    def head(self) -> Head:
        linear = StoredLinear({"lm_head": self.vocab_size}, self.hidden_size)
        return Head(linear, self.tie_word_embeddings)

    def norm(self, name: str, size: int) -> StoredNorm:
        return StoredNorm(name, size, self.rms_norm_eps)

    def head_norms(self, name: str) -> tuple[StoredNorm, StoredNorm]:
        query, key = (self.norm(f"{name}.{x}_norm", self.head_size) for x in "qk")
        return query, key

    def layer(self, name: str, index: int) -> Layer:
        attention_residual, mlp_residual = self.residuals(name)
        attention = self.attention(f"{name}.self_attn", index)
        return Layer(attention, attention_residual, self.mlp(f"{name}.mlp", index), mlp_residual)

    def residuals(self, name: str) -> tuple[Residual, Residual]:
        return (
            Residual(self.norm(f"{name}.input_layernorm", self.hidden_size)),
            Residual(self.norm(f"{name}.post_attention_layernorm", self.hidden_size)),
        )

    def attention(self, name: str, index: int) -> SelfAttention:
        output = {f"{name}.o_proj": self.hidden_size}
        return SelfAttention(
            qkv=self.qkv(name),
            output=StoredLinear(output, self.qkv_sizes[0], self.attention_bias),
            num_heads=self.num_attention_heads,
            num_kv_heads=self.num_key_value_heads or self.num_attention_heads,
            rope=self.rope(index),
        )

    def qkv(self, name: str) -> StoredLinear:
        outputs = {f"{name}.{x}_proj": size for x, size in zip("qkv", self.qkv_sizes, strict=True)}
        return StoredLinear(outputs, self.hidden_size, self.attention_bias)

    def rope(self, index: int) -> Rope | None:
        return self.rope_from(self.rope_settings())

    def rope_settings(self) -> dict[str, Any]:
        settings = dict(self.rope_scaling or self.rope_parameters)
        if self.original_max_position_embeddings:
            settings["original_max_position_embeddings"] = self.original_max_position_embeddings
        return settings

    def rope_from(self, scaling: dict[str, Any], **defaults: object) -> Rope:
        own = {"rope_theta": self.rope_theta, "head_size": self.head_size} | defaults
        return read_rope(scaling, max_position_embeddings=self.max_position_embeddings, **own)

    def mlp(self, name: str, index: int) -> Mlp:
        down = {f"{name}.down_proj": self.hidden_size}
        return DenseMlp(
            self.gate_up(name),
            Gate(activation_named(self.hidden_act)),
            StoredLinear(down, self.intermediate_size, self.mlp_bias),
        )

    def gate_up(self, name: str) -> StoredLinear:
        outputs = dict.fromkeys((f"{name}.gate_proj", f"{name}.up_proj"), self.intermediate_size)
        return StoredLinear(outputs, self.hidden_size, self.mlp_bias)


class WindowedLlama(Llama, kw_only=True):
    """The base of the families whose layers may have a sliding window."""

    sliding_window: Positive | None = None
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    def __post_init__(self) -> None:
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types must have num_hidden_layers items")

    def slides_by_default(self, index: int) -> bool:
        return True

    def slides(self, index: int) -> bool:
        if self.layer_types:
            return self.layer_types[index] == "sliding_attention"
        return self.slides_by_default(index)

    def attention(self, name: str, index: int) -> SelfAttention:
        window = self.sliding_window if self.slides(index) else None
        return replace(super().attention(name, index), window=window)
