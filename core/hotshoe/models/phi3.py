"""Phi-3, Phi-3.5 and Phi-4: Llama with its matrices stored fused."""

from hotshoe.layers import Positive, Rope, StoredLinear
from hotshoe.models.llama import WindowedLlama


class Phi3(WindowedLlama, kw_only=True):
    rms_norm_eps: float = 1e-5
    max_position_embeddings: Positive = 4096
    original_max_position_embeddings: Positive = 4096
    partial_rotary_factor: float = 1.0

    def qkv(self, name: str) -> StoredLinear:
        parts = self.qkv_sizes
        return StoredLinear({f"{name}.qkv_proj": sum(parts)}, self.hidden_size, parts=parts)

    def gate_up(self, name: str) -> StoredLinear:
        parts = (self.intermediate_size,) * 2
        return StoredLinear({f"{name}.gate_up_proj": sum(parts)}, self.hidden_size, parts=parts)

    def rope(self, index: int) -> Rope:
        scaling = self.rope_settings()
        # Early releases had these names for LongRoPE.
        if scaling.get("rope_type", scaling.get("type")) in ("su", "yarn"):
            scaling["rope_type"] = "longrope"
        return self.rope_from(scaling, partial_rotary_factor=self.partial_rotary_factor)
