"""Choice by scored offer, with a record of each choice and refusal."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Generic, TypeVar

from hotshoe.errors import ConfigError, HotshoeError, NoOfferError
from hotshoe.host.contest import Choice, Contest, best_first
from hotshoe.host.mistakes import checked_build
from hotshoe.host.plugins import PLUGIN_FAILURES, HookFailure, Plugins, locate_failure
from hotshoe.host.trials import Prover, Trial
from hotshoe.spec import (
    Attention,
    AttentionKernel,
    CacheBackend,
    CacheLayout,
    CacheOffer,
    CacheTier,
    Checkpoint,
    CheckpointNeed,
    Device,
    Executor,
    ExecutorNeed,
    Fused,
    ModelFactory,
    ModelNeed,
    Need,
    Offer,
    OutputFormats,
    PlatformNeed,
    QuantizationNeed,
    Target,
    TierNeed,
    WithdrawnError,
)
from hotshoe.spec.machine import usable_cores
from hotshoe.spec.parsers import checked_format

logger = logging.getLogger("hotshoe")

T = TypeVar("T")

_TRUSTED = "reference"


@dataclass(frozen=True)
class Chosen(Generic[T]):
    value: T
    plugin: str
    recordable: bool


@dataclass(frozen=True)
class AttentionChoice:
    attention: Chosen[AttentionKernel]
    cache: Chosen[CacheBackend]
    layout: CacheLayout


class Host:
    def __init__(self, plugins: Plugins, force: Mapping[str, str] | None = None) -> None:
        self.plugins = plugins
        self.choices: Counter[Choice] = Counter()
        """Each decision, with how many times it was made."""
        self.prover: Prover | None = None
        """With one, a kernel that fails its proof gives way to the next offer."""
        self.computes_in_pytorch = False
        """The model does, between its kernels."""
        self._warned: set[tuple[str, str, str]] = set()
        self._force = dict(force or {})
        for op, plugin in self._force.items():
            if op not in _need_names(Need):
                ops = ", ".join(sorted(_need_names(Need)))
                raise ConfigError(f"cannot force {op}={plugin}: the ops are {ops}")
            try:
                plugins.working(plugin)
            except ConfigError as error:
                raise ConfigError(f"cannot force {op}={plugin}: {error}") from None

    @classmethod
    def discover(cls, force: Mapping[str, str] | None = None) -> "Host":
        return cls(Plugins.discover(), force)

    @property
    def batch_invariant(self) -> bool:
        """Whether every kernel chosen so far is."""
        if self.computes_in_pytorch:
            return False
        needs = (PlatformNeed, ExecutorNeed, CheckpointNeed, QuantizationNeed, ModelNeed, TierNeed)
        others = [need.name for need in needs]
        kernels = [choice for choice in self.choices if choice.plugin and choice.need not in others]
        return all(choice.batch_invariant for choice in kernels)

    def open_device(self, kind: str = "auto", threads: int | None = None) -> Device:
        contest = self._platforms(PlatformNeed(threads or usable_cores(), kind))
        device: Device = self._build(contest).value
        return device

    def device_kind(self, kind: str = "auto") -> str:
        """What `open_device` would try first."""
        contest = self._platforms(PlatformNeed(1, kind))
        if not contest.offers:
            raise contest.error(self.plugins.absences())
        return contest.offers[0][1].name

    def executor(self, need: ExecutorNeed, name: str | None = None) -> Executor:
        contest = self._contest("hotshoe_executors", need)
        contest.keep_only(name or "auto")
        if name and not contest.offers:
            contest.passed_over += self.plugins.advice(name)
        executor: Executor = self._build(contest).value
        return executor

    def checkpoint(self, need: CheckpointNeed, load_format: str = "auto") -> Checkpoint:
        contest = self._contest("hotshoe_checkpoint_formats", need)
        contest.keep_only(load_format)
        checkpoint: Checkpoint = self._build(contest).value
        return checkpoint

    def quantization(self, need: QuantizationNeed) -> Checkpoint:
        contest = self._contest(hook := "hotshoe_quantization_methods", need)
        asked = [each.name for each in self.plugins.statuses if hook in each.hooks]
        if asked and not (contest.offers or contest.passed_over):
            contest.passed_over.append(f"it is not a method of {' or '.join(asked)}")
        checkpoint: Checkpoint = self._build(contest).value
        return checkpoint

    def model(self, need: ModelNeed) -> ModelFactory:
        factory: ModelFactory = self._build(self._contest("hotshoe_models", need)).value
        return factory

    def output_parsers(self) -> OutputFormats:
        """Every format on offer, best first. The choice waits for the chat template."""
        answers = self.plugins.ask("hotshoe_output_parsers")
        offers = [(plugin, offer) for plugin, offer in answers if isinstance(offer, Offer)]
        formats = []
        for plugin, offer in sorted(offers, key=best_first):
            try:
                formats.append(checked_format(offer.build()))
            except PLUGIN_FAILURES as failure:
                reason = locate_failure(failure)
                logger.warning("Parser %s of plugin %s is unused. %s", offer.name, plugin, reason)
        return OutputFormats.of(formats)

    def kernel(self, need: Need[T], target: Target) -> Chosen[T]:
        return self._build(self._contest("hotshoe_kernels", need, target=target), target)

    def fused_kernel(self, need: Fused[T], target: Target) -> Chosen[T] | None:
        """None when the parts are the better choice."""
        contest = self._contest("hotshoe_kernels", need, target=target)
        if contest.forced:
            return self._build(contest, target)
        parts = [self._contest("hotshoe_kernels", part, target=target) for part in need.parts()]
        for plugin, offer in contest.offers:
            for part in parts:
                if part.forced not in (None, plugin):
                    contest.drop(offer, f"{part.forced} is forced for {part.need.name}")
                    break
                if part.offers and part.offers[0][1].score > offer.score:
                    contest.drop(offer, f"{part.offers[0][0]} scores higher for {part.need.name}")
                    break
        try:
            return self._build(contest, target)
        except NoOfferError:
            return None

    def attention(
        self, need: Attention, target: Target, block_size: int | None = None
    ) -> AttentionChoice:
        """The attention kernel and cache backend with the highest score together."""
        caches = self._contest("hotshoe_cache_backends", need.cache, target=target)
        pairs: list[tuple[CacheOffer, Contest]] = []
        for _, offer in caches.offers:
            if not isinstance(offer, CacheOffer):
                caches.drop(offer, "a cache backend must come as a CacheOffer")
            elif block_size not in (None, offer.layout.block_size):
                caches.drop(offer, f"other layers have blocks of {block_size} tokens")
            else:
                hook = "hotshoe_attention_backends"
                kernels = self._contest(hook, need, layout=offer.layout, target=target)
                for _, kernel in kernels.offers:
                    if not need.heard_by(kernel):
                        kernels.drop(kernel, "attends only to earlier tokens")
                pairs.append((offer, kernels))
        # Each round that fails drops a cache, or a kernel from one cache's contest.
        while pairs := _still_possible(pairs, caches):
            offer, kernels = max(pairs, key=lambda pair: pair[0].score + pair[1].offers[0][1].score)
            if taken := self._take([(caches, offer), (kernels, kernels.offers[0][1])], target):
                backend, attention = taken
                return AttentionChoice(attention, backend, offer.layout)
        raise caches.error(self.plugins.absences())

    def tiers(self, need: TierNeed) -> list[CacheTier]:
        """The best offer of each name, best first. Those that the user wants must be there."""
        answers = self.plugins.ask("hotshoe_cache_tiers", need=need)
        tiers: list[CacheTier] = []
        names = (offer.name for _, offer in Contest(need, answers, None).offers)
        for name in dict.fromkeys([*names, *need.wanted]):
            rivals = [(p, a) for p, a in answers if a.name == name or isinstance(a, HookFailure)]
            try:
                tiers.append(self._build(Contest(need, rivals, self._force.get(need.name))).value)
            except NoOfferError:
                if name in need.wanted:
                    raise
        return tiers

    def _platforms(self, need: PlatformNeed) -> Contest:
        contest, kind = self._contest("hotshoe_platforms", need), need.kind
        reasons = "; ".join([*contest.passed_over, *self.plugins.absences()])
        contest.keep_only(kind)
        if not contest.offers and not contest.forced:
            # A plugin may be silent unless it is asked for its own kind, or for any.
            offers = self._contest("hotshoe_platforms", replace(need, kind="auto")).offers
            others = " or ".join(dict.fromkeys(offer.name for _, offer in offers))
            advice = f", only {others}" if others else ""
            raise NoOfferError(f"no plugin offers a device named {kind!r} here{advice}. {reasons}")
        return contest

    def _contest(self, hook: str, need: Need[Any], **arguments: object) -> Contest:
        answers = self.plugins.ask(hook, need=need, **arguments)
        return Contest(need, answers, self._force.get(need.name))

    def _build(self, contest: Contest, target: Target | None = None) -> Chosen[Any]:
        """Only kernels have a `target`."""
        for _, offer in contest.offers:
            if taken := self._take([(contest, offer)], target):
                return taken[0]
        need = contest.need
        self.choices[
            Choice(need.name, need.describe(), None, None, False, tuple(contest.passed_over))
        ] += 1
        raise contest.error(self.plugins.absences())

    def _take(
        self, entries: Sequence[tuple[Contest, Offer[Any]]], target: Target | None
    ) -> list[Chosen[Any]]:
        """Build and prove offers that work together. If that fails, drop one and return none."""
        bids = tuple(
            (contest.plugin_of(offer), replace(offer, build=cache(offer.build)))
            for contest, offer in entries
        )
        plugins = {plugin for plugin, _ in bids}
        if self.prover and target and plugins != {_TRUSTED}:
            contest, offer = entries[-1]
            verdict = self.prover.judge(Trial(contest.need, target, bids, self._versions(plugins)))
            if verdict.status == "failed":
                contest.drop(offer, f"failed its proof ({verdict.reason})")
                return []
        taken = []
        for (contest, offer), (plugin, bid) in zip(entries, bids, strict=True):
            try:
                taken.append(Chosen(checked_build(bid), plugin, offer.recordable))
            except HotshoeError:
                raise
            except WithdrawnError as withdrawal:
                contest.drop(offer, str(withdrawal))
                return []
            except PLUGIN_FAILURES as failure:
                reason = f"failed with {locate_failure(failure)}"
                # Every layer would say the same.
                if (warning := (contest.need.name, plugin, reason)) not in self._warned:
                    self._warned.add(warning)
                    logger.warning("The %s of plugin %s %s", *warning)
                contest.drop(offer, reason)
                return []
        self.choices.update(contest.choice(offer) for contest, offer in entries)
        return taken

    def _versions(self, plugins: set[str]) -> tuple[str, ...]:
        platforms = {choice.plugin for choice in self.choices if choice.need == PlatformNeed.name}
        involved = plugins | platforms
        return tuple(each.distribution for each in self.plugins.statuses if each.name in involved)


def _still_possible(
    pairs: Sequence[tuple[CacheOffer, Contest]], caches: Contest
) -> list[tuple[CacheOffer, Contest]]:
    """The caches that are on offer and that a kernel reads. Unread ones are dropped."""
    offered = [pair for pair in pairs if any(offer is pair[0] for _, offer in caches.offers)]
    for offer, kernels in offered:
        if not kernels.offers:
            caches.drop(offer, f"no attention reads it ({'; '.join(kernels.passed_over)})")
    return [(offer, kernels) for offer, kernels in offered if kernels.offers]


def _need_names(kind: type) -> set[str]:
    own = {kind.name} if hasattr(kind, "name") else set()
    return own.union(*map(_need_names, kind.__subclasses__()))
