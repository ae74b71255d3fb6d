"""The options of an engine, shared by `LLM` and the command line."""

import math
import re
from typing import TYPE_CHECKING

import msgspec

from hotshoe.errors import ConfigError

if TYPE_CHECKING:
    import torch

    from hotshoe.spec import CacheQuantization

DTYPES = {
    "bfloat16": "bfloat16",
    "float16": "float16",
    "half": "float16",
    "float32": "float32",
    "float": "float32",
}
KV_CACHE_DTYPES: "dict[str, CacheQuantization | None]" = {
    "auto": None,
    "int8": "int8",
    "fp8": "fp8",
    "fp8_e4m3": "fp8",
}
DEFAULT_LORAS = 8
DEFAULT_LORA_RANK = 64
_MOST = {
    "max_num_batched_tokens": 1 << 17,
    "threads": 1024,
    "tensor_parallel_size": 1024,
    "pipeline_parallel_size": 1024,
    "max_loras": 1024,
    "max_lora_rank": 1024,
    "max_images_per_request": 1024,
    "max_image_tokens": 1 << 16,
}


def dtype_name(dtype: "torch.dtype") -> str:
    """As options and configs spell it."""
    return str(dtype).removeprefix("torch.")


class EngineConfig(msgspec.Struct, frozen=True, kw_only=True):
    model: str
    """A folder, or a name on the Hugging Face hub."""
    revision: str | None = None
    download_dir: str | None = None
    device: str = "auto"
    dtype: str = "auto"
    """`auto` keeps the type that the checkpoint stores."""
    load_format: str = "auto"
    """`auto` recognises the files by their content."""
    runner: str = "auto"
    """`pooling` embeds with a plain decoder, and `generate` passes over pooling settings."""
    matryoshka: bool = False
    """The embeddings may be cut to any size, though the model's config does not say so."""
    quantization: str | None = None
    """A method to apply while loading. A quantized checkpoint needs none."""
    kv_cache_dtype: str = "auto"
    """`auto` is the model's dtype."""
    max_model_len: int | None = None
    """Prompt and output tokens of one sequence. Default: the model's own limit."""
    max_num_seqs: int = 256
    max_num_batched_tokens: int | None = None
    """Default: what suits the device."""
    kv_cache_memory: int | None = None
    """Bytes. Default: a share of the device's free memory."""
    speculative_method: str = "auto"
    """`ngram` guesses from a request's own text, and `auto` does where that changes no output.
    `none` turns speculation off."""
    speculative_model: str | None = None
    """A small model with the same tokenizer, which guesses too."""
    speculative_quantization: str | None = None
    """As `quantization`, for `speculative_model`."""
    swap_space: float | None = None
    """GiB of host memory for the KV blocks that leave the device. Default: up to 4 on a GPU."""
    kv_cache_dir: str | None = None
    """A folder in which cached prefixes outlive the process."""
    kv_cache_dir_size: int | None = None
    """Bytes. Default: 16 GiB, or half of the disk's free space if that is less."""
    enable_prefix_caching: bool = True
    enforce_eager: bool = False
    threads: int | None = None
    """For each rank. Default: its share of the cores that affinity and the cgroup quota allow."""
    tensor_parallel_size: int = 1
    """How many ranks divide each layer."""
    pipeline_parallel_size: int = 1
    """How many stages divide the layers."""
    distributed_executor_backend: str | None = None
    """Where ranks run: `uni`, `mp`, or a plugin's, such as `ray`. Default: on this machine."""
    seed: int | None = None
    """Seeds the requests that bring no seed of their own."""
    enable_lora: bool = False
    """Any of the next three implies it."""
    max_loras: int | None = None
    """Different adapters in one step. Default: `DEFAULT_LORAS`."""
    max_lora_rank: int | None = None
    """Default: `DEFAULT_LORA_RANK`."""
    max_cpu_loras: int | None = None
    """Adapters kept in host memory. Default: as many as fit a tenth of it."""
    max_images_per_request: int = 32
    """0 leaves a vision tower unloaded."""
    max_image_tokens: int | None = None
    """Larger images are scaled down. Default: as the model's image processor says."""
    allowed_media_domains: tuple[str, ...] = ()
    """Each is a host, or `host:port`, that requests' images may be downloaded from."""
    allowed_local_media_path: str | None = None
    """A folder that requests' images may be read from."""
    force: dict[str, str] = {}
    """Op name to the plugin that must supply it, such as `{"linear": "reference"}`."""

    @property
    def num_ranks(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def has_lora(self) -> bool:
        return any((self.enable_lora, self.max_loras, self.max_lora_rank, self.max_cpu_loras))

    def __post_init__(self) -> None:
        if self.dtype != "auto" and self.dtype not in DTYPES:
            raise ConfigError(f"unknown dtype {self.dtype!r}: use auto, {', '.join(DTYPES)}")
        if self.runner not in ("auto", "generate", "pooling"):
            raise ConfigError(f"unknown runner {self.runner!r}: use auto, generate or pooling")
        if self.kv_cache_dtype not in KV_CACHE_DTYPES:
            raise ConfigError(
                f"unknown kv_cache_dtype {self.kv_cache_dtype!r}: use {', '.join(KV_CACHE_DTYPES)}"
            )
        for name in (
            "max_model_len",
            "max_num_seqs",
            "max_num_batched_tokens",
            "kv_cache_memory",
            "kv_cache_dir_size",
            "threads",
            "tensor_parallel_size",
            "pipeline_parallel_size",
            "max_loras",
            "max_lora_rank",
            "max_cpu_loras",
            "max_image_tokens",
        ):
            value = getattr(self, name)
            if value is not None and (not isinstance(value, int) or value < 1):
                raise ConfigError(f"{name} must be a whole number of 1 or more, not {value!r}")
        for name, most in _MOST.items():
            if (getattr(self, name) or 0) > most:
                raise ConfigError(f"{name} must be at most {most}, not {getattr(self, name)}")
        if self.max_images_per_request < 0:
            raise ConfigError("max_images_per_request must be 0 or more")
        for host in self.allowed_media_domains:
            if not re.fullmatch(r"([\w.-]+|\[[\da-fA-F:]+\])(:\d+)?", host, re.ASCII):
                raise ConfigError(
                    "allowed_media_domains takes hosts such as images.example.com or "
                    f"10.0.0.5:9000, with no scheme, path or wildcard, not {host!r}"
                )
        if self.speculative_method not in ("auto", "ngram", "none"):
            raise ConfigError(
                f"unknown speculative_method {self.speculative_method!r}: use auto, ngram or none"
            )
        if self.speculative_model and self.speculative_method == "none":
            raise ConfigError("speculative_method is none, so speculative_model is idle: drop one")
        if self.speculative_quantization and not self.speculative_model:
            raise ConfigError("speculative_quantization applies to speculative_model: name one")
        if not 0 <= (self.swap_space or 0) < math.inf:
            raise ConfigError(f"swap_space must be 0 or more GiB, not {self.swap_space}")
        if self.kv_cache_dir_size and not self.kv_cache_dir:
            raise ConfigError("kv_cache_dir_size bounds a folder: name one with kv_cache_dir")
        for name in "swap_space", "kv_cache_dir":
            if getattr(self, name) and not self.enable_prefix_caching:
                raise ConfigError(f"{name} finds blocks by their prefix: enable prefix caching")
            if getattr(self, name) and self.num_ranks > 1:
                raise ConfigError(
                    f"KV blocks cannot leave the device on several ranks: leave out {name}"
                )
