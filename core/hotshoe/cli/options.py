"""The engine's flags, declared once for every command that loads a model.

@with_engine_options
def command(model: Model, *, engine_options: EngineOptions) -> None:
    config = EngineConfig(model=model, **engine_options)
"""

import functools
import inspect
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import msgspec
import typer

from hotshoe.config import EngineConfig
from hotshoe.errors import ConfigError

if TYPE_CHECKING:
    from hotshoe.messages import Adapter

T = TypeVar("T")

EngineOptions = dict[str, Any]
"""Every field of `EngineConfig` but `model`."""

MODEL_HELP = "A folder, or a name on the Hugging Face hub."
Model = Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP)]
LoraModules = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME=PATH", help="A PEFT adapter, in a folder or on the hub. Repeatable."
    ),
]

_SIZE = re.compile(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i?)b?|b?)", re.IGNORECASE)


def parse_size(text: str) -> int:
    """Bytes. As in vLLM, `2G` counts in powers of 1024 and `2g` in powers of 1000."""
    match = _SIZE.fullmatch(text)
    if match is None:
        raise ConfigError(f"{text!r} is not a size: give bytes, or a suffix as in 512M or 2G")
    number, unit, binary = match.groups()
    if unit is None:
        return int(float(number))
    base = 1024 if binary or unit.isupper() else 1000
    return int(float(number) * base ** ("kmgt".index(unit.lower()) + 1))


def parse_forced(pairs: list[str]) -> dict[str, str]:
    forced: dict[str, str] = {}
    for pair in pairs:
        op, _, plugin = pair.partition("=")
        if not op or not plugin:
            raise ConfigError(f"--force takes OP=PLUGIN, such as linear=reference, not {pair!r}")
        if forced.setdefault(op, plugin) != plugin:
            raise ConfigError(f"--force names two plugins for {op}: keep one")
    return forced


def with_adapters(
    config: EngineConfig, modules: list[str] | None, model_names: list[str], more: bool = False
) -> "tuple[EngineConfig, list[Adapter]]":
    """Find `--lora-modules`, and make room for them. `more` adapters may come later."""
    if not (modules or more):
        return config, []
    # Not at the top: it would delay the start of every engine.
    from hotshoe.adapters.modules import find_modules, with_room_for

    adapters = find_modules(modules or [], model_names, config.download_dir)
    return with_room_for(config, adapters, more), adapters


def _flag(kind: Any, help: str, *names: str, metavar: str | None = None) -> Any:
    return Annotated[
        kind, typer.Option(*names, help=help, metavar=metavar, rich_help_panel="Engine")
    ]


_FLAGS = {
    "revision": _flag(str | None, "A branch, tag or commit of the hub repository."),
    "download_dir": _flag(str | None, "Where downloads are kept. Default: the hub's cache."),
    "device": _flag(str, "The platform to run on, such as cpu. auto picks the best on offer."),
    "dtype": _flag(str, "bfloat16, float16 or float32. auto keeps the checkpoint's."),
    "load_format": _flag(str, "Such as safetensors or gguf. auto recognises the files."),
    "runner": _flag(str, "generate or pooling. auto recognises embedding models and rerankers."),
    "matryoshka": _flag(bool, "Let requests cut embeddings to any size.", "--matryoshka"),
    "quantization": _flag(
        str | None,
        "Quantize while loading: int8, int4, fp8 or nf4. A quantized checkpoint needs no flag.",
        "--quantization",
        "-q",
    ),
    "kv_cache_dtype": _flag(str, "int8 or fp8 halve the KV cache. auto is the model's dtype."),
    "max_model_len": _flag(
        int | None, "Prompt and output tokens of one sequence. Default: the model's limit."
    ),
    "max_num_seqs": _flag(int, "Sequences that run at once."),
    "max_num_batched_tokens": _flag(int | None, "Tokens in one step. Default: the device's."),
    "kv_cache_memory": _flag(
        str | None, "Such as 512M or 2G. Default: a share of free memory.", metavar="SIZE"
    ),
    "speculative_method": _flag(
        str, "ngram guesses from a request's own text, auto where no output changes, none never."
    ),
    "speculative_model": _flag(
        str | None, "A small model with the same tokenizer, to guess with.", metavar="MODEL"
    ),
    "speculative_quantization": _flag(str | None, "As --quantization, for that model."),
    "swap_space": _flag(
        float | None, "GiB of host memory for evicted KV blocks. Default: up to 4 on a GPU."
    ),
    "kv_cache_dir": _flag(
        str | None, "Keep cached prefixes here, so that they survive a restart.", metavar="FOLDER"
    ),
    "kv_cache_dir_size": _flag(
        str | None, "Default: 16G, or half of the disk's free space.", metavar="SIZE"
    ),
    "enable_prefix_caching": _flag(bool, "Reuse the KV of prompts that begin alike."),
    "enforce_eager": _flag(bool, "Call each op from Python; replay nothing.", "--enforce-eager"),
    "threads": _flag(int | None, "Kernel threads of each rank. Default: its share of the cores."),
    "tensor_parallel_size": _flag(
        int, "Divide each layer among this many ranks.", "--tensor-parallel-size", "-tp"
    ),
    "pipeline_parallel_size": _flag(
        int, "Divide the layers into this many stages.", "--pipeline-parallel-size", "-pp"
    ),
    "distributed_executor_backend": _flag(
        str | None, "Where ranks run: mp on this machine, or ray on a cluster. Default: mp."
    ),
    "seed": _flag(int | None, "Seeds the requests that bring no seed of their own."),
    "enable_lora": _flag(bool, "Make room for LoRA adapters. Any other LoRA flag implies it."),
    "max_loras": _flag(int | None, "Different adapters in one step. Default: up to 8."),
    "max_lora_rank": _flag(int | None, "Default: the largest in --lora-modules, or else 64."),
    "max_cpu_loras": _flag(int | None, "Adapters kept in host memory. Default: a tenth of it."),
    "max_images_per_request": _flag(int, "0 leaves a vision tower unloaded."),
    "max_image_tokens": _flag(int | None, "Scale larger images down. Default: the model's."),
    "allowed_media_domains": _flag(
        list[str] | None, "Download requests' images from here. Repeatable.", metavar="HOST[:PORT]"
    ),
    "allowed_local_media_path": _flag(
        str | None, "Read requests' images from this folder.", metavar="FOLDER"
    ),
    "force": _flag(
        list[str] | None, "Take an op from this plugin. Repeatable.", metavar="OP=PLUGIN"
    ),
}


def with_engine_options(command: Callable[..., T]) -> Callable[..., T]:
    """Put the engine's flags in place of a typer command's `engine_options` parameter."""
    defaults = {field.name: field.default for field in msgspec.structs.fields(EngineConfig)}
    defaults["force"] = defaults["allowed_media_domains"] = None
    flags = [
        inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=defaults[name], annotation=annotation
        )
        for name, annotation in _FLAGS.items()
    ]
    return with_flags(command, "engine_options", flags, _parse_engine_flags)


def _parse_engine_flags(options: dict[str, Any]) -> EngineOptions:
    options["force"] = parse_forced(options["force"] or [])
    options["allowed_media_domains"] = tuple(options["allowed_media_domains"] or ())
    for name in "kv_cache_memory", "kv_cache_dir_size":
        if options[name] is not None:
            options[name] = parse_size(options[name])
    return options


def with_flags(
    command: Callable[..., T],
    name: str,
    flags: Sequence[inspect.Parameter],
    parse: Callable[[dict[str, Any]], object] = dict,
) -> Callable[..., T]:
    """Typer sees keyword-only `flags` in place of the parameter `name`, which gets their values."""
    signature = inspect.signature(command, eval_str=True)
    parameters = [*(p for p in signature.parameters.values() if p.name != name), *flags]

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> T:
        values = {flag.name: arguments.pop(flag.name) for flag in flags}
        return command(**arguments, **{name: parse(values)})

    wrapper.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {p.name: p.annotation for p in parameters}
    return wrapper
