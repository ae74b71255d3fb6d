"""Qwen2 and Qwen2.5, with biases on Q, K and V; and Qwen3, with a norm on each head instead."""

from dataclasses import replace

from hotshoe.layers import Positive, SelfAttention, StoredLinear
from hotshoe.models.llama import WindowedLlama


class _Qwen(WindowedLlama, kw_only=True):
    num_key_value_heads: Positive | None = 32
    max_position_embeddings: Positive = 32768
    use_sliding_window: bool = False
    sliding_window: Positive | None = 4096
    max_window_layers: int = 28

    def slides_by_default(self, index: int) -> bool:
        return index >= self.max_window_layers

    def slides(self, index: int) -> bool:
        return self.use_sliding_window and super().slides(index)


class Qwen2(_Qwen, kw_only=True):
    def qkv(self, name: str) -> StoredLinear:
        return replace(super().qkv(name), bias=True)

    def attention(self, name: str, index: int) -> SelfAttention:
        # Some configs set `attention_bias`, which means nothing to this family.
        attention = super().attention(name, index)
        return replace(attention, output=replace(attention.output, bias=None))


class Qwen3(_Qwen, kw_only=True):
    head_dim: Positive | None = 128

    def attention(self, name: str, index: int) -> SelfAttention:
        return replace(super().attention(name, index), head_norms=self.head_norms(name))
