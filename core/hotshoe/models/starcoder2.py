"""StarCoder2: Llama's attention, with LayerNorm, biases and an MLP that has no gate."""

import msgspec

from hotshoe.layers import DenseMlp, Mlp, Positive, StoredLinear, StoredNorm, activation_named
from hotshoe.models.llama import WindowedLlama
from hotshoe.spec import Activate


class Starcoder2(WindowedLlama, kw_only=True):
    num_key_value_heads: Positive | None = 2
    hidden_act: str = "gelu_pytorch_tanh"
    norm_epsilon: float = 1e-5
    attention_bias: bool | None = msgspec.field(default=True, name="use_bias")
    tie_word_embeddings: bool = True
    max_position_embeddings: Positive = 4096

    def norm(self, name: str, size: int) -> StoredNorm:
        return StoredNorm(name, size, self.norm_epsilon, centered=True)

    def mlp(self, name: str, index: int) -> Mlp:
        width, inner, bias = self.hidden_size, self.intermediate_size, self.attention_bias
        return DenseMlp(
            StoredLinear({f"{name}.c_fc": inner}, width, bias),
            Activate(activation_named(self.hidden_act)),
            StoredLinear({f"{name}.c_proj": width}, inner, bias),
        )
