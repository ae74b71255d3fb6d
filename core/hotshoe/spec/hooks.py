"""The hooks. Each is shown a need and yields offers and refusals, or nothing.

They run only while an engine starts. A hook may leave out arguments that it does not use.
"""

from collections.abc import Iterable
from typing import Any

import pluggy

from hotshoe.spec.attention import Attention, AttentionKernel, CacheLayout, CacheNeed, CacheOffer
from hotshoe.spec.checkpoint import Checkpoint, CheckpointNeed, QuantizationNeed
from hotshoe.spec.device import Device, PlatformNeed, Target
from hotshoe.spec.executor import Executor, ExecutorNeed
from hotshoe.spec.model import ModelFactory, ModelNeed
from hotshoe.spec.offers import Answers, Need, Refusal
from hotshoe.spec.parsers import ReasoningFormat, ToolFormat
from hotshoe.spec.tiers import CacheTier, TierNeed

API_VERSION = 2
"""A plugin sets `HOTSHOE_API_VERSION` to the number that it was written for."""
OLDEST_API_VERSION = 1
"""Plugins load from this version up to `API_VERSION`. Only a change that breaks them raises it."""

ENTRY_POINT_GROUP = "hotshoe"

hookimpl = pluggy.HookimplMarker(ENTRY_POINT_GROUP)
_hookspec = pluggy.HookspecMarker(ENTRY_POINT_GROUP)


@_hookspec
def hotshoe_platforms(need: PlatformNeed) -> Answers[Device]:
    """Probe for hardware, and offer to open it."""
    return ()


@_hookspec
def hotshoe_kernels(need: Need[Any], target: Target) -> Answers[Any]:
    """Offer a kernel for one op. Yield nothing for a kind of need that you do not know."""
    return ()


@_hookspec
def hotshoe_cache_backends(need: CacheNeed, target: Target) -> Iterable[CacheOffer | Refusal]:
    """Offer a way to store one layer's K and V."""
    return ()


@_hookspec
def hotshoe_cache_tiers(need: TierNeed) -> Answers[CacheTier]:
    """Offer a slower and larger home for the KV blocks of prefixes."""
    return ()


@_hookspec
def hotshoe_attention_backends(
    need: Attention, layout: CacheLayout, target: Target
) -> Answers[AttentionKernel]:
    """Offer attention over a cache in `layout`. Called once for each layout on offer."""
    return ()


@_hookspec
def hotshoe_checkpoint_formats(need: CheckpointNeed) -> Answers[Checkpoint]:
    """Recognise a model's files, and offer to read them."""
    return ()


@_hookspec
def hotshoe_quantization_methods(need: QuantizationNeed) -> Answers[Checkpoint]:
    """Offer to decode a checkpoint's quantized tensors, or to quantize its dense ones."""
    return ()


@_hookspec
def hotshoe_models(need: ModelNeed) -> Answers[ModelFactory]:
    """Offer to build the model that a config describes."""
    return ()


@_hookspec
def hotshoe_executors(need: ExecutorNeed) -> Answers[Executor]:
    """Offer to find places for a model's ranks, and to start their processes."""
    return ()


@_hookspec
def hotshoe_output_parsers() -> Answers[ToolFormat | ReasoningFormat]:
    """Offer ways in which models write tool calls and reasoning."""
    return ()
