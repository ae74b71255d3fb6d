"""How large the KV cache is, and how long a sequence it allows."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from humanize import naturalsize

from hotshoe.config import EngineConfig
from hotshoe.engine.ranks.team import ALONE, Team
from hotshoe.errors import ConfigError
from hotshoe.spec import CacheLayout, Device, Memory

logger = logging.getLogger("hotshoe")
_size = partial(naturalsize, binary=True)

# Shares of the memory that is free once the weights are loaded.
_MOST = 0.85
_USUAL_WHEN_SHARED = 0.3
_WORKING_BYTES = 1 << 30
"""Logits, recordings, kernels and their working memory all come after the cache is sized."""


@dataclass(frozen=True)
class StepLimits:
    """The most that one step holds."""

    tokens: int
    sequences: int
    outputs: int
    """Rows of logits: one a sequence, and some for scoring prompts."""

    @classmethod
    def of(cls, config: EngineConfig, device: Device) -> "StepLimits":
        tokens = config.max_num_batched_tokens or device.step_tokens
        # Every running sequence takes a token of each step.
        sequences = min(config.max_num_seqs, tokens)
        return cls(tokens, sequences, min(max(sequences, 64), tokens))


@dataclass(frozen=True)
class Capacity:
    num_blocks: int
    block_size: int
    block_bytes: int
    """Over all layers, on the rank where it is the most."""
    max_model_len: int


def own_memory(device: Device, team: Team) -> Memory:
    """This rank's share of what is free, once all have loaded their weights."""
    team.exchange(None, None)
    memory = device.memory()
    return replace(memory, free=memory.free // team.num_on_machine) if memory.shared else memory


def plan_capacity(
    config: EngineConfig,
    layouts: Sequence[CacheLayout],
    max_model_len: int,
    memory: Memory,
    team: Team = ALONE,
    most_tokens: int | None = None,
) -> Capacity:
    """Every rank comes to the same plan, which is the one that the tightest has room for.

    `most_tokens` bounds the running sequences together, if the cache keeps nothing else.
    """
    block_size, own_bytes = layouts[0].block_size, sum(layout.block_bytes for layout in layouts)
    sizes = team.exchange((block_size, own_bytes), tuple[int, int])
    if any(size != block_size for size, _ in sizes):
        raise ConfigError("the ranks' caches have blocks of different sizes: use like devices")
    block_bytes = max(num_bytes for _, num_bytes in sizes)
    memory = replace(memory, free=min(team.exchange(memory.free * block_bytes // own_bytes, int)))
    sequence_bytes = math.ceil(max_model_len / block_size) * block_bytes
    if config.kv_cache_memory:
        budget = config.kv_cache_memory
        if budget > memory.free:
            raise ConfigError(
                f"kv_cache_memory is {_size(budget)}, but only {_size(memory.free)} is free: "
                "lower it"
            )
    else:
        most = memory.free * _MOST
        if not memory.shared:
            most = min(most, memory.free - min(_WORKING_BYTES, memory.free / 2))
        usual = memory.free * _USUAL_WHEN_SHARED if memory.shared else most
        useful = config.max_num_seqs * sequence_bytes
        if most_tokens:
            # Each sequence may end in a block that it does not fill.
            useful = min(useful, (most_tokens // block_size + config.max_num_seqs) * block_bytes)
        budget = int(min(max(usual, sequence_bytes), most, useful))

    num_blocks = budget // block_bytes
    num_tokens = num_blocks * block_size
    if num_tokens < max_model_len:
        shortfall = (
            f"{max_model_len} tokens need {_size(sequence_bytes)} of KV cache, and there is room "
            f"for {_size(budget)} ({num_tokens} tokens)"
        )
        if config.max_model_len or not num_tokens:
            shorter = "lower max_model_len, or " if num_tokens else ""
            is_capped = config.kv_cache_memory or num_tokens
            larger = "raise kv_cache_memory" if is_capped else "free memory, or use a smaller model"
            raise ConfigError(f"{shortfall}: {shorter}{larger}")
        logger.warning("%s, so sequences are limited to that", shortfall)
        max_model_len = num_tokens
    logger.info(
        "KV cache: up to %s for %d tokens, of %s free; context length %d",
        _size(num_blocks * block_bytes),
        num_tokens,
        _size(memory.free),
        max_model_len,
    )
    return Capacity(num_blocks, block_size, block_bytes, max_model_len)
