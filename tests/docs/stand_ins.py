"""Tiny models under the names that the docs use. A folder wins over a name on the hub."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForSequenceClassification

from hotshoe.testing import tiny_llama
from hotshoe.testing.random_adapter import random_adapter
from hotshoe.testing.tiny_tokenizer import END_OF_TURN_ID
from tests.gguf.writing import converted, write
from tests.pooling.tiny import encoder, with_modules
from tests.quant.checkpoints import write_quantized
from tests.quant.makers import MAKERS
from tests.server.harness import write_certificate
from tests.transformers_plugin.tiny import tiny_config, write_tiny
from tests.vision.models import noise, write_model

CHAT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


def write_stand_ins(folder: Path):
    chat = _terse_llama(folder / CHAT_MODEL)
    for name in "MODEL", *(CHAT_MODEL.replace("360M", size) for size in ("135M", "1.7B")):
        (folder / name).symlink_to(chat)
    for name in "SmolLM2-360M-Instruct-Q8_0.gguf", "model-Q4_K_M.gguf":
        write(folder / name, *converted(chat))
    write_tiny(folder / "allenai/OLMo-2-0425-1B-Instruct", tiny_config("olmo2"))
    write_quantized(folder / "my-awq-model", MAKERS["awq"])
    write_certificate(folder)
    config = json.loads((chat / "config.json").read_text())
    for name in "sql", "owner/poet", "adapters/sql-v2":
        random_adapter(folder / name, config, rank=4, strength=0.01)
    with_modules(
        encoder(folder / "bert"), folder / "sentence-transformers/all-MiniLM-L6-v2", "mean"
    )
    reranker = folder / "cross-encoder/ms-marco-MiniLM-L6-v2"
    encoder(reranker, kind=AutoModelForSequenceClassification, num_labels=1)
    write_model(folder / "Qwen/Qwen2.5-VL-3B-Instruct", "qwen2_5_vl")
    noise(47, 33).save(folder / "cat.jpg")


def _terse_llama(folder: Path) -> Path:
    """At any usual temperature it answers "k", and closes JSON as soon as a grammar lets it."""
    tiny_llama(folder, max_position_embeddings=4096, tie_word_embeddings=False)
    weights = {name: each * 0 for name, each in load_file(folder / "model.safetensors").items()}
    weights["model.norm.weight"] += 1
    embedding, head = weights["model.embed_tokens.weight"], weights["lm_head.weight"]
    embedding[:, 0] = 1
    embedding[ord("\n"), 1] = 1
    head[[END_OF_TURN_ID, *b'"}],1'], 0] = torch.tensor([50.0, 42, 34, 26, 18, 10])
    head[list(b" \t\r\n"), 0] = -10
    head[ord("k"), 1] = 60
    save_file(weights, folder / "model.safetensors")
    return folder
