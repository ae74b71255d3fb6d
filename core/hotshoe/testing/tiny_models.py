"""Random checkpoints that load in milliseconds, in Hotshoe and in transformers."""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from hotshoe.config import dtype_name
from hotshoe.testing.shapes import tensor_shapes
from hotshoe.testing.tiny_families import CONFIGS
from hotshoe.testing.tiny_tokenizer import END_OF_TURN_ID, NUM_TOKENS, write_tokenizer

TINY_FAMILIES = tuple(CONFIGS)

_Shapes = Iterable[tuple[str, tuple[int, ...]]]


def tiny_model(
    folder: Path | str,
    family: str,
    *,
    seed: int = 0,
    dtype: torch.dtype = torch.float32,
    omit: Collection[str] = (),
    **config_overrides: Any,
) -> Path:
    """Write a checkpoint of one of `TINY_FAMILIES` into `folder`, and return it.

    Token ids 0 to 255 are bytes; `<|endoftext|>`, `<|im_start|>` and `<|im_end|>` (the EOS)
    follow. The chat template is ChatML and there is no BOS. `config_overrides` go into
    config.json and shape the weights; the keys in `omit` are left out of it.
    """
    class_name, own = CONFIGS[family]
    config = {
        "architectures": [class_name],
        "model_type": family,
        "vocab_size": NUM_TOKENS,
        **own,
        "bos_token_id": None,
        "pad_token_id": None,
        "eos_token_id": END_OF_TURN_ID,
        "torch_dtype": dtype_name(dtype),
    }
    config = {key: value for key, value in (config | config_overrides).items() if key not in omit}
    generation_config = {"eos_token_id": config.get("eos_token_id")}

    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")
    (folder / "generation_config.json").write_text(json.dumps(generation_config), encoding="utf-8")
    write_tokenizer(folder)

    # Llama's are listed here, so that it can be written with a config that Hotshoe refuses.
    shapes: _Shapes = _llama_shapes(config) if family == "llama" else tensor_shapes(config).items()
    generator = torch.Generator().manual_seed(seed)
    tensors = {name: _random_parameter(name, shape, generator).to(dtype) for name, shape in shapes}
    if family.startswith("gemma"):  # Its norms add 1 to what they store.
        tensors |= {name: tensor - 1 for name, tensor in tensors.items() if "norm" in name}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def tiny_llama(folder: Path | str, **options: Any) -> Path:
    """`tiny_model` of the family `llama`."""
    return tiny_model(folder, "llama", **options)


def _llama_shapes(config: Mapping[str, Any]) -> Iterator[tuple[str, tuple[int, ...]]]:
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    num_heads = config["num_attention_heads"]
    head_size = config.get("head_dim") or hidden // num_heads
    kv_width = (config.get("num_key_value_heads") or num_heads) * head_size
    linears = {
        "self_attn.q_proj": (num_heads * head_size, hidden),
        "self_attn.k_proj": (kv_width, hidden),
        "self_attn.v_proj": (kv_width, hidden),
        "self_attn.o_proj": (hidden, num_heads * head_size),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    yield "model.embed_tokens.weight", (config["vocab_size"], hidden)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        yield f"{layer}.input_layernorm.weight", (hidden,)
        yield f"{layer}.post_attention_layernorm.weight", (hidden,)
        for name, shape in linears.items():
            yield f"{layer}.{name}.weight", shape
            if config.get("mlp_bias" if name.startswith("mlp") else "attention_bias"):
                yield f"{layer}.{name}.bias", shape[:1]
    yield "model.norm.weight", (hidden,)
    if not config.get("tie_word_embeddings"):
        yield "lm_head.weight", (config["vocab_size"], hidden)


def _random_parameter(
    name: str, shape: tuple[int, ...], generator: torch.Generator
) -> torch.Tensor:
    """Large enough that attention is sharp and each parameter moves the logits."""
    noise = torch.randn(shape, generator=generator)
    if len(shape) == 1:
        return 0.5 * noise if name.endswith(".bias") else 1 + 0.3 * noise
    return noise.mul_(1.5 * shape[1] ** -0.5)
