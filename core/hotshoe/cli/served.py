"""The flags of `hotshoe serve` that are one model's own. `--extra-model` takes them again."""

import inspect
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from hotshoe.cli.chat_template import ChatTemplateFlag, template_source
from hotshoe.cli.options import (
    EngineOptions,
    LoraModules,
    Model,
    with_adapters,
    with_engine_options,
    with_flags,
)
from hotshoe.config import EngineConfig
from hotshoe.errors import ConfigError
from hotshoe.server.links import Scaling
from hotshoe.server.settings import ModelSettings

_TARGET_QUEUE_DEPTH = 16
_DOWNSCALE_DELAY = 300
_MOST_REPLICAS = 1024

ModelOptions = dict[str, Any]
"""The arguments of `model_settings`."""


def option(metavar: str, help: str, **more: Any) -> Any:
    return typer.Option(metavar=metavar, help=help, **more)


@with_engine_options
def model_settings(
    *,
    model: Model,
    served_model_name: Annotated[
        list[str] | None, option("NAME", "The model's name in the API. Repeatable.")
    ] = None,
    chat_template: ChatTemplateFlag = None,
    lora_modules: LoraModules = None,
    allowed_lora_path: Annotated[
        Path | None,
        option(
            "FOLDER",
            "Let clients load adapters from here, and unload any.",
            exists=True,
            file_okay=False,
            resolve_path=True,
        ),
    ] = None,
    replicas: Annotated[
        int | None, option("N", "Run this many engines, on Ray.", min=1, max=_MOST_REPLICAS)
    ] = None,
    max_replicas: Annotated[
        int | None, option("N", "Add engines under load, up to N.", min=1, max=_MOST_REPLICAS)
    ] = None,
    target_queue_depth: Annotated[
        int, option("N", "Add one when each holds more sequences than this.", min=1)
    ] = _TARGET_QUEUE_DEPTH,
    downscale_delay: Annotated[
        int, option("SECONDS", "Remove one that is unneeded for this long.", min=0)
    ] = _DOWNSCALE_DELAY,
    engine_options: EngineOptions,
) -> ModelSettings:
    config = EngineConfig(model=model, **engine_options)
    scaling = _scaling(replicas, max_replicas, target_queue_depth, downscale_delay)
    names = served_model_name or [model]
    config, adapters = with_adapters(config, lora_modules, names, bool(allowed_lora_path))
    return ModelSettings(
        config=config,
        names=names,
        chat_template=template_source(chat_template),
        adapters=adapters,
        allowed_lora_path=allowed_lora_path,
        scaling=scaling,
    )


def _scaling(least: int | None, most: int | None, queue_depth: int, delay: int) -> Scaling:
    if most is None and (queue_depth, delay) != (_TARGET_QUEUE_DEPTH, _DOWNSCALE_DELAY):
        raise ConfigError(
            "--target-queue-depth and --downscale-delay are for autoscaling: give --max-replicas"
        )
    return Scaling(least or 1, most or least or 1, queue_depth, delay)


def with_model_options(command: Callable[..., None]) -> Callable[..., None]:
    """Put a model's flags, and its engine's, in place of a command's `model_options` parameter."""
    flags = list(inspect.signature(model_settings).parameters.values())
    return with_flags(command, "model_options", flags)


def parse_extra_model(line: str) -> ModelSettings:
    try:
        words = shlex.split(line)
    except ValueError as error:
        raise ConfigError(f"--extra-model is split as a shell would split it: {error}") from None
    parser = typer.Typer(add_completion=False, rich_markup_mode=None)
    about = "Another model behind the same endpoint. It takes none of the first one's flags."
    parser.command(help=about)(model_settings)
    command = typer.main.get_command(parser)
    result = command.main(words, "hotshoe serve --extra-model", standalone_mode=False)
    if not isinstance(result, ModelSettings):  # The status after --help, or Ctrl-C.
        raise typer.Exit(result)
    return result
