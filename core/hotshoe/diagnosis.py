"""A report on this machine, its plugins and their choices."""

import platform
import tempfile
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib.metadata import version

import msgspec
import torch
from humanize import naturalsize

from hotshoe.config import EngineConfig, dtype_name
from hotshoe.engine import Engine
from hotshoe.errors import HotshoeError
from hotshoe.host import Choice, Host, PluginStatus, Verdict, need_label
from hotshoe.host.catalog import advise
from hotshoe.proof.examiner import Examiner
from hotshoe.spec import API_VERSION, Device
from hotshoe.spec.machine import usable_cores
from hotshoe.testing import tiny_llama

_LIBRARIES = ("hotshoe", "torch", "numpy", "tokenizers", "safetensors", "huggingface-hub")
# Small, but with sizes that kernels for real models accept.
_STAND_IN = {
    "vocab_size": 1024,
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_hidden_layers": 1,
    "num_attention_heads": 8,
}


class Report(msgspec.Struct):
    system: dict[str, str]
    versions: dict[str, str]
    plugins: list[PluginStatus]
    device: dict[str, str] = {}
    model: dict[str, str] = {}
    choices: list[Choice] = []
    replay_breaks: dict[str, int] = {}
    """The ops that run from Python within each step, with how many times."""
    proofs: list[Verdict] = []
    advice: list[str] = []
    """What to install."""
    error: str | None = None


def diagnose(config: EngineConfig, *, verify: bool = False, host: Host | None = None) -> Report:
    """With no model in `config`, only the device is opened, unless it is to `verify`."""
    host = host or Host.discover(config.force)
    if verify:
        host.prover = Examiner(afresh=True)
    report = Report(
        system={
            "os": platform.platform(),
            "python": platform.python_version(),
            "usable cores": str(usable_cores()),
        },
        versions={"plugin API": str(API_VERSION)} | {name: version(name) for name in _LIBRARIES},
        plugins=host.plugins.statuses,
    )
    try:
        if config.model or verify:
            with _with_a_model(config) as loadable, closing(Engine(loadable, host)) as engine:
                report.device = _describe(engine.device)
                _add_model(report, engine, config.model or "a small random Llama")
        else:
            with closing(host.open_device(config.device, config.threads)) as device:
                report.device = _describe(device)
    except HotshoeError as error:
        report.error = str(error)
    except Exception:  # A fault of ours or a plugin's is when the report is needed most.
        report.error = traceback.format_exc().strip()
    report.choices = list(host.choices)
    report.proofs = host.prover.verdicts if host.prover else []
    report.advice = advise([plugin.name for plugin in report.plugins], report.device.get("kind"))
    return report


@contextmanager
def _with_a_model(config: EngineConfig) -> Iterator[EngineConfig]:
    if config.model:
        yield config
        return
    with tempfile.TemporaryDirectory() as folder:
        positions = config.max_model_len or 512
        tiny_llama(folder, dtype=torch.bfloat16, max_position_embeddings=positions, **_STAND_IN)
        yield msgspec.structs.replace(config, model=folder)


def _describe(device: Device) -> dict[str, str]:
    memory = device.memory()
    free, total = (naturalsize(size, binary=True) for size in (memory.free, memory.total))
    return {"kind": device.kind, **device.describe(), "memory": f"{free} free of {total}"}


def _add_model(report: Report, engine: Engine, name: str) -> None:
    model = engine.model
    report.model = {
        "name": name,
        "dtype": dtype_name(model.target.dtype),
        "context length": str(model.capacity.max_model_len),
        "KV cache": f"{model.capacity.num_blocks} blocks of {model.capacity.block_size} tokens",
        "steps": "replayed" if model.runner.replay else "eager",
        "batch-invariant": "yes" if engine.host.batch_invariant else "no",
    }
    report.replay_breaks = dict(Counter(model.runner.replay.breaks if model.runner.replay else ()))


def render(report: Report) -> str:
    sections = {
        "System": _facts(report.system),
        "Versions": _facts(report.versions),
        "Plugins": [
            f"{plugin.name} ({plugin.distribution}): "
            + (f"not in use. {plugin.error}" if plugin.error else "ok")
            for plugin in report.plugins
        ],
        "Device": _facts(report.device),
        "Model": _facts(report.model),
        "Choices": [line for choice in report.choices for line in _choice_lines(choice)],
        "Run eagerly between replayed segments": [
            f"{op}: {count} a step" for op, count in report.replay_breaks.items()
        ],
        "Compared with the reference": [_proof_line(verdict) for verdict in report.proofs],
        "To install": report.advice,
        "Error": (report.error or "").splitlines(),
    }
    return "\n\n".join("\n  ".join([title, *lines]) for title, lines in sections.items() if lines)


def _facts(facts: dict[str, str]) -> list[str]:
    return [f"{name}: {value}" for name, value in facts.items()]


def _choice_lines(choice: Choice) -> Iterator[str]:
    taken = f"{choice.offer}, from plugin {choice.plugin}" if choice.plugin else "no offer"
    yield f"{need_label(choice.need, choice.details)}: {taken}"
    yield from (f"  not {reason}" for reason in choice.passed_over)


def _proof_line(verdict: Verdict) -> str:
    status = "FAILED" if verdict.status == "failed" else verdict.status
    outcome = status + " (cached)" * verdict.cached + f": {verdict.reason}" * bool(verdict.reason)
    return f"{need_label(verdict.need, verdict.details)}, from plugin {verdict.plugins}: {outcome}"
