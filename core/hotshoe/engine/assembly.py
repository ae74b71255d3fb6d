"""Which parts a model and its options give an engine. The engine's loop never asks."""

from typing import NamedTuple

from hotshoe.config import EngineConfig
from hotshoe.engine.constraints import Constraints
from hotshoe.engine.decoder import Decoder
from hotshoe.engine.loading import LoadedModel, load_model
from hotshoe.engine.lora.store import NoStore, Store
from hotshoe.engine.lora.turns import Turns
from hotshoe.engine.pooling.pooler import Pooler
from hotshoe.engine.pooling.scheduler import WholeScheduler
from hotshoe.engine.ranks.team import Team
from hotshoe.engine.scheduler import Scheduler
from hotshoe.engine.speculation.decoder import SpeculativeDecoder
from hotshoe.engine.speculation.draft_model import DraftModel
from hotshoe.engine.speculation.drafter import Drafter
from hotshoe.engine.speculation.setup import load_draft_model, may_speculate
from hotshoe.engine.stepper import Stepper
from hotshoe.engine.supplier import Supplier
from hotshoe.errors import ConfigError
from hotshoe.host import Host
from hotshoe.spec import Checkpoint, Device


class Parts(NamedTuple):
    model: LoadedModel
    scheduler: Scheduler
    stepper: Stepper
    constraints: Constraints
    adapters: Store | NoStore


def assemble(
    config: EngineConfig, host: Host, device: Device, checkpoint: Checkpoint, team: Team
) -> Parts:
    with team.working():
        draft_model = load_draft_model(config, host, device, checkpoint)
        model = load_model(config, host, device, checkpoint, team)
    suppliers: list[Supplier] = [model.gallery] if model.gallery else []
    store: Store | NoStore = NoStore()
    if bank := model.adapters:
        store = Store(bank.layout, config.max_cpu_loras)
        suppliers.append(Turns(bank, store, model.limits.sequences))
    constraints = Constraints(model.info)
    suppliers.append(constraints.slow_grammars)
    stepper = _stepper(config, host, model, draft_model, constraints)
    return Parts(model, _scheduler(model, suppliers), stepper, constraints, store)


def _scheduler(model: LoadedModel, suppliers: list[Supplier]) -> Scheduler:
    if isinstance(pooler := model.sampler, Pooler) and pooler.plan.whole:
        return WholeScheduler(model.blocks, model.limits, suppliers, pooler.plan)
    return Scheduler(model.blocks, model.limits, suppliers)


def _stepper(
    config: EngineConfig,
    host: Host,
    model: LoadedModel,
    draft_model: DraftModel | None,
    constraints: Constraints,
) -> Stepper:
    if isinstance(model.sampler, Pooler):
        if draft_model:
            raise ConfigError("this model gives vectors, not tokens: drop speculative_model")
        return model.sampler
    common = model.runner, model.sampler, constraints, model.target.device.asynchronous
    if may_speculate(config, host, model.info):
        return SpeculativeDecoder(*common, Drafter(model, draft_model))
    return Decoder(*common)
