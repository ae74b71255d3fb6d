"""A model of transformers as a Hotshoe model: each step is one row of tokens."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor

from hotshoe.spec import (
    Attention,
    ConfigError,
    ModelContext,
    ModelFactory,
    ModelNeed,
    Shard,
    Step,
    WithdrawnError,
)
from hotshoe_transformers.attention import attending
from hotshoe_transformers.exchange import Exchange
from hotshoe_transformers.kernels import Kernels
from hotshoe_transformers.loading import Loader
from hotshoe_transformers.plan import Plan
from hotshoe_transformers.rehearsal import Rehearsal
from hotshoe_transformers.skeleton import Skeleton
from hotshoe_transformers.split import Split, Splitter
from hotshoe_transformers.stages import Stage, check_stages, planned_layers
from hotshoe_transformers.stand_ins import put_stand_ins
from hotshoe_transformers.stored import Names, Stored


@torch.no_grad()
def prepare(need: ModelNeed) -> ModelFactory:
    """All that can be done without the weights, and so every refusal."""
    try:
        skeleton = Skeleton(need.config)
    except WithdrawnError:
        raise
    except Exception as error:
        reason = " ".join(f"{type(error).__name__}: {error}".split())
        raise WithdrawnError(f"transformers cannot build it from its config ({reason})") from error
    names = Names(skeleton.model)
    put_stand_ins(skeleton.model)
    trained = skeleton.trained_length
    rehearsal = Rehearsal(skeleton, min(need.max_model_len or trained, trained))
    rehearsal.run()
    return Rehearsed(skeleton, Plan(names, rehearsal.watch), rehearsal)


class Rehearsed:
    """A `ModelFactory` that is `Divisible`. It builds one model."""

    def __init__(self, skeleton: Skeleton, plan: Plan, rehearsal: Rehearsal) -> None:
        self.skeleton, self.plan, self.vocab_size = skeleton, plan, rehearsal.vocab_size
        self.attentions = list(zip(rehearsal.callers, rehearsal.needs, strict=True))
        self._splitter = cache(partial(Splitter, skeleton, plan, dict(self.attentions)))

    def __call__(self, context: ModelContext) -> "TransformersModel":
        return TransformersModel(self, context)

    def check_division(self, shard: Shard) -> None:
        model = self.skeleton.model
        layers = planned_layers(model)
        if shard.num_stages > 1 and not layers:
            raise ConfigError(
                f"transformers has no pp_plan for {type(model).__name__}, so "
                "pipeline_parallel_size can only be 1"
            )
        num_heads = min(need.num_heads for _, need in self.attentions)
        shard.check_fits(num_heads, len(layers) if layers else 1)
        self.split(shard)
        if shard.num_stages > 1:
            check_stages(self.skeleton, self.plan, shard)

    def split(self, shard: Shard) -> Split:
        return self._splitter(shard.tensor_size).split(shard) if shard.tensor_size > 1 else Split()


class TransformersModel:
    def __init__(self, rehearsed: Rehearsed, context: ModelContext) -> None:
        self.vocab_size = rehearsed.vocab_size
        self._skeleton = skeleton = rehearsed.skeleton
        plan, shard = rehearsed.plan, context.shard
        context.context_length(skeleton.trained_length)
        target, split = context.run_eagerly(), rehearsed.split(shard)
        self._kernels = kernels = Kernels(context, target)
        exchange = Exchange(context, kernels)
        stage = Stage(skeleton.model, plan, shard) if shard.num_stages > 1 else None
        absent = stage.absent if stage else set()
        self._as_stage: Callable[[], AbstractContextManager[None]] = nullcontext
        if stage:
            self._as_stage = partial(stage.running, kernels.zero, exchange.receive, exchange.send)
        stored = Stored(plan.names, context.weights, target.dtype)
        Loader(plan, split, stored, kernels, exchange).load(absent)
        self._attentions = [
            self._bind_attention(context, need, shard if module in split.by_heads else Shard())
            for module, need in rehearsed.attentions
            if module not in absent
        ]

    def _bind_attention(
        self, context: ModelContext, need: Attention, shard: Shard
    ) -> Callable[[Tensor, Tensor, Tensor, Step], Tensor]:
        """The heads of other ranks get zeros."""
        heads, kv_heads = shard.heads(need.num_heads, need.cache.num_kv_heads)
        own_cache = replace(need.cache, num_kv_heads=len(kv_heads))
        attention = context.attention(replace(need, num_heads=len(heads), cache=own_cache))
        size, as_matrix = need.cache.head_size, self._kernels.matrix

        def attend(query: Tensor, key: Tensor, value: Tensor, step: Step) -> Tensor:
            q, k, v = (
                as_matrix(x[:, own.start : own.stop].transpose(1, 2), len(own) * size)
                for x, own in ((query, heads), (key, kv_heads), (value, kv_heads))
            )
            out = q.new_zeros(len(q), need.num_heads * size)
            attention(out[:, heads.start * size : heads.stop * size], q, k, v, step)
            return out.view(1, len(q), -1, size)

        return attend

    @torch.inference_mode()
    def forward(self, step: Step, logits: Tensor) -> None:
        num_tokens, num_outputs = step.tokens.count, step.outputs.count
        attentions = iter(self._attentions)

        def attend(_: object, query: Tensor, key: Tensor, value: Tensor, *rest: object) -> Tensor:
            return next(attentions)(query, key, value, step)

        with attending(attend), self._as_stage():
            logits[:num_outputs] = self._skeleton.logits(
                step.token_ids.device[:num_tokens].long(),
                step.output_rows.device[:num_outputs].long(),
                position_ids=step.positions.device[None, :num_tokens].long(),
            )
