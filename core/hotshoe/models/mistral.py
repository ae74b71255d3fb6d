"""Mistral: Llama with a sliding window."""

from hotshoe.layers import Positive
from hotshoe.models.llama import WindowedLlama


class Mistral(WindowedLlama, kw_only=True):
    num_key_value_heads: Positive | None = 8
    max_position_embeddings: Positive = 131072
    sliding_window: Positive | None = 4096
