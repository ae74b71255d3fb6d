"""Each architecture's keys, as the config that transformers has for it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from hotshoe.spec import CheckpointError
from hotshoe_gguf.metadata import Metadata, damaged

T = TypeVar("T")
Default = TypeVar("Default")

Config = dict[str, Any]

_SIZES = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "max_position_embeddings": "context_length",
}
# No tensor's shape vouches for these before the rotary table, their product, is allocated.
_MAX_POSITIONS, _MAX_HEAD_SIZE = 1 << 24, 1 << 10
# Files do not record what sets these models apart, so llama.cpp knows them by their depth too.
_GEMMA2_27B_LAYERS, _GEMMA3_27B_LAYERS, _BAICHUAN_13B_LAYERS = 46, 62, 40


@dataclass(frozen=True)
class Keys:
    """Those that start with the architecture's name."""

    metadata: Metadata
    architecture: str
    num_tokens: int
    take_vector: Callable[[str], list[float] | None]
    """A tensor that transformers keeps in the config."""

    def get(self, key: str, kind: type[T], default: Default) -> T | Default:
        return self.metadata.get(f"{self.architecture}.{key}", kind, default)

    def size(self, key: str, default: int | None = None) -> int:
        size = self._number(key, int, default)
        self.check(size > 0, key, size)
        return size

    def amount(self, key: str, default: float | None = None) -> float:
        value = self._number(key, float, default)
        self.check(0 <= value < math.inf, key, value)
        return value

    def check(self, condition: bool, key: str, fault: object) -> None:
        if not condition:
            raise damaged(self.metadata.path, f"{self.architecture}.{key} is {fault}")

    def _number(self, key: str, kind: type[T], default: T | None) -> T:
        if default is None:
            return self.metadata.require(f"{self.architecture}.{key}", kind)
        return self.get(key, kind, default)


def _sizes(keys: Keys, *, causal: bool = True) -> Config:
    config = {ours: keys.size(key) for ours, key in _SIZES.items()}
    num_heads, length = config["num_attention_heads"], config["max_position_embeddings"]
    head_size = keys.size("attention.key_length", config["hidden_size"] // num_heads)
    for what, size, limit in (
        (f"{keys.architecture}.context_length", length, _MAX_POSITIONS),
        ("the head size", head_size, _MAX_HEAD_SIZE),
    ):
        if size > limit:
            raise damaged(keys.metadata.path, f"{what} is {size}, and the limit is {limit}")
    _check_is_head_size(keys, "attention.value_length", head_size)
    if keys.get("attention.causal", bool, causal) != causal:
        kind = "an encoder" if causal else "a decoder"
        raise CheckpointError(
            f"{keys.metadata.path} is {kind}, and {keys.architecture} does not run as one here"
        )
    return config | {
        "model_type": keys.architecture,
        "vocab_size": keys.size("vocab_size", keys.num_tokens),
        "num_key_value_heads": keys.size("attention.head_count_kv", num_heads),
        "head_dim": head_size,
        # A stored head is used all the same.
        "tie_word_embeddings": True,
    }


def _check_is_head_size(keys: Keys, key: str, head_size: int) -> None:
    size = keys.size(key, head_size)
    keys.check(size == head_size, key, f"{size}, not the head size, {head_size}")


def _rotary(keys: Keys, *, may_be_partial: bool = False) -> Config:
    config = _sizes(keys)
    head_size = config["head_dim"]
    if not may_be_partial:
        _check_is_head_size(keys, "rope.dimension_count", head_size)
    rotated = keys.size("rope.dimension_count", head_size)
    keys.check(rotated <= head_size, "rope.dimension_count", f"{rotated}, above the head size")
    kind = keys.get("rope.scaling.type", str, "linear")
    factor = keys.amount("rope.scaling.factor", keys.amount("rope.scale_linear", 0.0)) or 1.0
    rope = {
        "rope_type": "default" if kind == "none" else kind,
        "rope_theta": keys.amount("rope.freq_base", 10000.0),
        "factor": factor,
        # The half keeps this from rounding down when it is multiplied back.
        "partial_rotary_factor": min(1.0, (rotated + 0.5) / head_size),
    }
    if kind == "yarn":
        key = "rope.scaling.original_context_length"
        original = keys.size(key, config["max_position_embeddings"])
        keys.check(original * factor <= _MAX_POSITIONS, key, f"{original}, too long to scale")
        rope["original_max_position_embeddings"] = original
        rope["truncate"] = keys.get("rope.scaling.yarn_truncate", bool, True)
        rope["attention_factor"] = keys.amount("rope.scaling.yarn_attn_factor", 0.0) or None
        for name in ("beta_fast", "beta_slow"):
            rope[name] = keys.amount(f"rope.scaling.yarn_{name}", 0.0) or None
    return config | {"rope_scaling": rope}


def _window(keys: Keys, default: int = 0) -> int | None:
    return keys.get("attention.sliding_window", int, default) or None


def llama(keys: Keys, *, may_be_partial: bool = False) -> Config:
    eps = keys.amount("attention.layer_norm_rms_epsilon")
    return _rotary(keys, may_be_partial=may_be_partial) | {"rms_norm_eps": eps}


def bert(keys: Keys) -> Config:
    return _sizes(keys, causal=False) | {
        "layer_norm_eps": keys.amount("attention.layer_norm_epsilon"),
        "type_vocab_size": keys.metadata.get("tokenizer.ggml.token_type_count", int, 2),
    }


def _experts(keys: Keys) -> Config:
    return {
        "num_local_experts": keys.size("expert_count"),
        "num_experts_per_tok": keys.size("expert_used_count"),
    }


def llama_or_mixtral(keys: Keys) -> Config:
    if not keys.get("expert_count", int, 0):
        return llama(keys)
    return llama(keys) | _experts(keys) | {"model_type": "mixtral"}


def qwen3_moe(keys: Keys) -> Config:
    config = llama(keys) | _experts(keys)
    share = config["intermediate_size"] // config["num_experts_per_tok"]
    return config | {
        "model_type": "qwen3_moe",
        "moe_intermediate_size": keys.size("expert_feed_forward_length", share),
        # Files do not record this, and llama.cpp always does it.
        "norm_topk_prob": True,
    }


def baichuan(keys: Keys) -> Config:
    keys.get("tensor_data_layout", str, None)  # The same in every file.
    config = llama(keys)
    alibi = config["num_hidden_layers"] == _BAICHUAN_13B_LAYERS
    return config | {"alibi": alibi, "split_qkv": True}


def _gemma(keys: Keys, layers_of_27b: int) -> Config:
    config = llama(keys)
    width_a_head = config["hidden_size"] / config["num_attention_heads"]
    is_27b = config["num_hidden_layers"] == layers_of_27b
    return config | {"query_pre_attn_scalar": width_a_head if is_27b else config["head_dim"]}


def gemma2(keys: Keys) -> Config:
    return _gemma(keys, _GEMMA2_27B_LAYERS) | {
        "sliding_window": _window(keys, 4096),
        "attn_logit_softcapping": keys.amount("attn_logit_softcapping", 50.0) or None,
        "final_logit_softcapping": keys.amount("final_logit_softcapping", 30.0) or None,
    }


def gemma3(keys: Keys) -> Config:
    window = _window(keys)
    pattern: Any = keys.get("attention.sliding_window_pattern", int | list[bool], 6)  # type: ignore[arg-type]
    config = _gemma(keys, _GEMMA3_27B_LAYERS) | {
        "model_type": "gemma3_text",
        "sliding_window": window,
        "final_logit_softcapping": keys.amount("final_logit_softcapping", 0.0) or None,
        "rope_local_base_freq": keys.amount("rope.freq_base_swa", 10000.0),
    }
    if window and isinstance(pattern, list):
        kinds = ["sliding_attention" if slides else "full_attention" for slides in pattern]
        return config | {"layer_types": kinds}
    return config | {"sliding_window_pattern": pattern if window else 1}


def granite(keys: Keys) -> Config:
    config = llama(keys)
    return config | {
        "embedding_multiplier": keys.amount("embedding_scale", 0.0) or 1.0,
        "residual_multiplier": keys.amount("residual_scale", 0.0) or 1.0,
        "attention_multiplier": keys.amount("attention.scale", 0.0) or config["head_dim"] ** -0.5,
        "logits_scaling": keys.amount("logit_scale"),
    }


def phi3(keys: Keys) -> Config:
    config = llama(keys, may_be_partial=True)
    original = keys.size("rope.scaling.original_context_length", config["max_position_embeddings"])
    factors = {
        f"{x}_factor": keys.take_vector(f"rope_factors_{x}.weight") for x in ("short", "long")
    }
    if any(factors.values()):
        amplitude = keys.amount("rope.scaling.attn_factor", 1.0)
        config["rope_scaling"] |= factors | {"rope_type": "longrope", "attention_factor": amplitude}
    return config | {"original_max_position_embeddings": original, "sliding_window": _window(keys)}


def starcoder2(keys: Keys) -> Config:
    eps = keys.amount("attention.layer_norm_epsilon")
    # A null `use_bias` takes the biases that are stored.
    return _rotary(keys) | {"norm_epsilon": eps, "use_bias": None, "sliding_window": _window(keys)}


def gpt_neox(keys: Keys) -> Config:
    return _rotary(keys, may_be_partial=True) | {
        "model_type": "gpt_neox",
        "layer_norm_eps": keys.amount("attention.layer_norm_epsilon"),
        "use_parallel_residual": keys.get("use_parallel_residual", bool, True),
    }


def gpt2(keys: Keys) -> Config:
    config = _sizes(keys)
    return config | {
        "n_embd": config["hidden_size"],
        "n_inner": config["intermediate_size"],
        "n_layer": config["num_hidden_layers"],
        "n_head": config["num_attention_heads"],
        "n_positions": config["max_position_embeddings"],
        "layer_norm_epsilon": keys.amount("attention.layer_norm_epsilon"),
    }
