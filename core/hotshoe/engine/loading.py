"""From options to a model that is ready to run."""

import logging
from dataclasses import dataclass
from functools import partial

import torch
from tqdm import tqdm

from hotshoe.checkpoint.accounting import CountedWeights
from hotshoe.checkpoint.fit import warn_if_too_large
from hotshoe.checkpoint.tokens import eos_token_ids, read_vocabulary, sampling_defaults
from hotshoe.config import DEFAULT_LORA_RANK, DEFAULT_LORAS, EngineConfig, dtype_name
from hotshoe.engine.blocks import BlockPool
from hotshoe.engine.builder import ModelBuilder
from hotshoe.engine.capacity import Capacity, StepLimits, own_memory, plan_capacity
from hotshoe.engine.eager import eager_model, multiplies_in_pytorch
from hotshoe.engine.identity import digested
from hotshoe.engine.lora.bank import Bank
from hotshoe.engine.lora.layout import Layout
from hotshoe.engine.pooling.model import PooledModel
from hotshoe.engine.pooling.plan import plan_pooling
from hotshoe.engine.pooling.pooler import Pooler
from hotshoe.engine.precision import converted_dtype
from hotshoe.engine.ranks.runner import SharedRunner
from hotshoe.engine.ranks.team import ALONE, Team
from hotshoe.engine.runner import Runner
from hotshoe.engine.sampler import Sampler
from hotshoe.engine.storage import KvStorage
from hotshoe.engine.tiers import Tiers, open_tiers
from hotshoe.engine.touching import Toucher
from hotshoe.engine.vision.gallery import Gallery
from hotshoe.engine.vision.loading import load_vision
from hotshoe.host import Host
from hotshoe.messages import ModelInfo
from hotshoe.proof import prove_on_first_use
from hotshoe.spec import (
    Checkpoint,
    Device,
    Embedding,
    Experts,
    Linear,
    ModelNeed,
    Target,
    VisionModel,
)

logger = logging.getLogger("hotshoe")


@dataclass(frozen=True)
class LoadedModel:
    info: ModelInfo
    target: Target
    limits: StepLimits
    capacity: Capacity
    storage: KvStorage
    tiers: Tiers
    blocks: BlockPool
    toucher: Toucher
    runner: Runner
    sampler: Sampler | Pooler
    adapters: Bank | None
    gallery: Gallery | None


def load_model(
    config: EngineConfig, host: Host, device: Device, checkpoint: Checkpoint, team: Team = ALONE
) -> LoadedModel:
    """Every rank of `team` calls it, and loads its own part."""
    checkpoint = digested(checkpoint, config)
    # Before anything that would download the weights.
    build_model = host.model(ModelNeed(checkpoint.config, max_model_len=config.max_model_len))
    vocabulary = read_vocabulary(checkpoint)
    if pooling := plan_pooling(config, checkpoint, build_model, device):
        config = pooling.config

    forced_dtype = converted_dtype(config.dtype, checkpoint, device)
    dtype = forced_dtype or checkpoint.dtype
    target, limits = Target(device, dtype), StepLimits.of(config, device)
    facts = ", ".join(f"{name}: {value}" for name, value in device.describe().items())
    logger.info("Loading %s as %s on %s (%s)", config.model, dtype_name(dtype), device.kind, facts)
    warn_if_too_large(checkpoint, config, device, dtype)
    prove_on_first_use(host, device)
    hidden = bool(team.rank) or None  # None shows it on a terminal.
    with tqdm(
        total=len(checkpoint.names), desc="Loading weights", unit="", leave=False, disable=hidden
    ) as progress:
        weights = CountedWeights(checkpoint, progress.update, forced_dtype)
        builder = ModelBuilder(host, target, weights, config, limits, team.shard, team.collectives)
        if config.has_lora:
            rank = config.max_lora_rank or DEFAULT_LORA_RANK
            layout = Layout(dtype, rank, weights)
            builder.adapters = Bank(device, layout, config.max_loras or DEFAULT_LORAS, team)
        pooled = PooledModel(pooling, device, limits, builder) if pooling else None
        model = pooled or build_model(builder)
        image_settings, images = None, None
        if isinstance(model, VisionModel):
            image_settings, images = load_vision(
                model.vision, builder, checkpoint, config, host, target, limits.tokens
            )
    weights.check_all_used()
    _warn_of_slow_weights(host)
    if builder.eager:
        model = eager_model(model, host)
    if team.collectives and not multiplies_in_pytorch(host):
        # After each sum or copy, PyTorch's other threads would spin on the kernels' cores.
        torch.set_num_threads(1)
    if adapters := builder.adapters:
        adapters.allocate(limits)

    layouts = [attention.layout for attention in builder.attentions]
    memory = own_memory(device, team)
    # Whole sequences last for one step, and two steps may overlap.
    most_tokens = 2 * limits.tokens if pooling and pooling.whole else None
    capacity = plan_capacity(config, layouts, builder.max_model_len, memory, team, most_tokens)
    builder.allocate_caches(capacity.num_blocks)
    storage = KvStorage(device, builder.attentions, capacity, team)
    width = pooled.width if pooled else model.vocab_size
    new_runner = partial(SharedRunner, team) if team.collectives else Runner
    inputs = [each for each in (adapters, images) if each]
    runner = new_runner(model, target, capacity, limits, width, inputs)
    if not (config.enforce_eager or builder.eager):
        runner.record(builder.tape)
    drawable = [token_id for token_id in vocabulary.values() if token_id < model.vocab_size]
    info = ModelInfo(
        vocab_size=model.vocab_size,
        max_model_len=capacity.max_model_len,
        eos_token_ids=eos_token_ids(checkpoint, vocabulary),
        sampling_defaults=sampling_defaults(checkpoint),
        tokenizer=checkpoint.tokenizer,
        pooling=pooled.info if pooled else None,
        images=image_settings,
        short_length=builder.short_length,
    )
    sampler = (
        Pooler(pooled, runner, device)
        if pooled
        else Sampler(host, target, limits.outputs, drawable)
    )
    tiers = open_tiers(config, host, device, storage.caches, checkpoint)
    blocks = BlockPool(storage, tiers, config.enable_prefix_caching)
    toucher = Toucher(device, storage.caches if config.num_ranks == 1 else (), capacity)
    if gallery := images.gallery if images else None:
        gallery.count_cached = blocks.count_cached
    return LoadedModel(
        info,
        target,
        limits,
        capacity,
        storage,
        tiers,
        blocks,
        toucher,
        runner,
        sampler,
        adapters,
        gallery,
    )


def _warn_of_slow_weights(host: Host) -> None:
    """The reference expands quantized weights at every step, which nobody should meet unawares."""
    slow = {
        "; ".join(choice.passed_over) or "install a plugin for this device, such as hotshoe-cpu"
        for choice in host.choices
        if choice.plugin == "reference"
        and choice.need in (Linear.name, Embedding.name, Experts.name)
        and not choice.details.startswith("dense ")
    }
    for reason in sorted(slow):
        logger.warning("Some quantized weights run very slowly, in plain PyTorch (%s)", reason)
