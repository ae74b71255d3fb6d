"""PEFT's `adapter_config.json`."""

import logging
import math
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from reprlib import repr as brief
from typing import Annotated, Any, TypeVar

import msgspec

from hotshoe.adapters.patterns import full_matches
from hotshoe.errors import CheckpointError

logger = logging.getLogger("hotshoe")

T = TypeVar("T")

CONFIG_FILE = "adapter_config.json"
MERGE_ADVICE = "merge it into its model with PEFT's merge_and_unload, and serve that"

_MAX_BYTES = 1 << 20
_Rank = Annotated[int, msgspec.Meta(ge=1)]

_UNSUPPORTED = {
    "alora_invocation_tokens",
    "layer_replication",
    "lora_bias",
    "modules_to_save",
    "target_parameters",
    "trainable_token_indices",
}
# Each of PEFT's variants has a key of this shape, so one that is newer than this is refused too.
_VARIANT = re.compile(r"use_(?!rslora$).*|(?!(eva|megatron|runtime)_).*_config")
# The other ways to start training change the model's own weights.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


class Settings(msgspec.Struct, frozen=True):
    r: _Rank = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, _Rank] = {}
    alpha_pattern: dict[str, float] = {}
    target_modules: list[str] | str = "all-linear"

    @property
    def max_rank(self) -> int:
        return max([self.r, *self.rank_pattern.values()])

    def ranks_and_scales(self, modules: Collection[str]) -> dict[str, tuple[int, float]]:
        ranks = _by_module(self.rank_pattern, modules, self.r)
        alphas = _by_module(self.alpha_pattern, modules, self.lora_alpha)
        return {
            module: (rank, alphas[module] / (math.sqrt(rank) if self.use_rslora else rank))
            for module, rank in ranks.items()
        }

    def check_targets(self, modules: Collection[str]) -> None:
        """`modules` are those that the adapter has matrices for."""
        targets = self.target_modules
        if targets == "all-linear":
            return
        if isinstance(targets, str):
            matches = full_matches([targets], modules)
        else:
            matches = {t: [m for m in modules if f".{m}".endswith(f".{t}")] for t in targets}
        if unmatched := set(modules).difference(*matches.values()):
            raise CheckpointError(
                f"it has weights for {min(unmatched)}, which none of target_modules in "
                f"{CONFIG_FILE} matches ({brief(targets)}): correct that list"
            )
        # Trainers give every family one list, and PEFT passes over the layers that a model lacks.
        if idle := sorted(target for target, matched in matches.items() if not matched):
            logger.warning("An adapter has no weights for its target_modules %s", brief(idle))


def _by_module(patterns: Mapping[str, T], modules: Collection[str], default: T) -> dict[str, T]:
    """The first pattern that matches the end of a module's name gives its value."""
    values = {rf"(.*\.)?({key})": value for key, value in patterns.items()}
    by_module = dict.fromkeys(modules, default)
    for pattern, matched in reversed(full_matches(values, modules).items()):
        by_module |= dict.fromkeys(matched, values[pattern])
    return by_module


def read_settings(path: Path) -> Settings:
    if path.stat().st_size > _MAX_BYTES:
        raise CheckpointError(f"{CONFIG_FILE} is over the limit of {_MAX_BYTES} bytes")
    try:
        given = msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=dict[str, Any])
        given = {key: value for key, value in given.items() if value is not None}
        _refuse_variants(given)
        settings = msgspec.convert(given, Settings)
        targets = [settings.target_modules] if isinstance(settings.target_modules, str) else []
        for pattern in (*settings.rank_pattern, *settings.alpha_pattern, *targets):
            re.compile(pattern)
    except (ValueError, OverflowError, RecursionError, msgspec.DecodeError, re.error) as error:
        raise CheckpointError(f"{CONFIG_FILE} is invalid ({error}): save it again") from None
    return settings


def _refuse_variants(given: Mapping[str, Any]) -> None:
    allowed = {"peft_type": ("LORA",), "bias": ("none",), "init_lora_weights": _PLAIN_STARTS}
    for key, value in given.items():
        is_variant = value and (key in _UNSUPPORTED or _VARIANT.fullmatch(key))
        if is_variant or value not in allowed.get(key, [value]):
            raise CheckpointError(f"{key}={brief(value)} is not supported: {MERGE_ADVICE}")
