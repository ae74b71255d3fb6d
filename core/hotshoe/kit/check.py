"""`hotshoe plugin check`. Each stage prints as it goes, since a faulty kernel can crash it."""

import subprocess
import sys
import traceback
from collections import Counter
from collections.abc import Sequence
from importlib.metadata import entry_points
from itertools import groupby

import torch
from msgspec.structs import replace
from tqdm import tqdm

from hotshoe.config import DTYPES, EngineConfig, dtype_name
from hotshoe.diagnosis import diagnose
from hotshoe.errors import ConfigError
from hotshoe.host import Plugins
from hotshoe.kit.checked_weights import WeightCheckingHost
from hotshoe.kit.generation import generation_fault
from hotshoe.kit.timing import NUM_KEYS, time_kernels
from hotshoe.spec.hooks import ENTRY_POINT_GROUP
from hotshoe.testing import Case, Subject, conformance_cases

_SUITE_HOOKS = {
    "hotshoe_platforms",
    "hotshoe_kernels",
    "hotshoe_cache_backends",
    "hotshoe_attention_backends",
}
_SLOW_MODULES = {"torch", "numba", "triton", "transformers", "ray"}


def check_plugin(
    name: str, config: EngineConfig, patterns: Sequence[str], *, quick: bool, timed: bool
) -> bool:
    """Whether it passed. A model is loaded if `config` names one, or a quantization."""
    plugins = Plugins.discover()
    hooks = plugins.working(name).hooks
    has_cases = not _SUITE_HOOKS.isdisjoint(hooks)
    has_model = bool(config.model or config.quantization)
    if not (has_cases or has_model):
        raise ConfigError(
            f"{name} has no device or kernel for the conformance suite: to check it on a model "
            "that uses it, add --model MODEL or --quantization METHOD"
        )
    cases = conformance_cases(*patterns, large=not quick)
    outcomes = [_check_import(name)]
    if has_cases:
        dtype = getattr(torch, DTYPES.get(config.dtype, "bfloat16"))
        with Subject(
            name, dtype, device=config.device, threads=config.threads, plugins=plugins, quick=quick
        ) as subject:
            config = replace(config, device=subject.target.device.kind)
            outcomes.append(_check_cases(subject, cases))
            if timed and all(outcomes):
                _print_timings(subject, {case.op for case in cases})
    if "hotshoe_platforms" in hooks and not patterns and all(outcomes):
        outcomes.append(_check_generation(config))
    if has_model:
        outcomes.append(_check_model(name, config))
    print(f"\n{name} {'passed' if all(outcomes) else 'FAILED'}")
    return all(outcomes)


def _check_import(name: str) -> bool:
    module = entry_points(group=ENTRY_POINT_GROUP)[name].module
    code = (
        "import importlib, sys; importlib.import_module(sys.argv[1]); print(); print(*sys.modules)"
    )
    # -P: as in an engine, the current folder is not on the path.
    run = subprocess.run([sys.executable, "-Pc", code, module], capture_output=True, text=True)
    if run.returncode:
        print(f"Import: FAILED: {module} cannot be imported by itself\n{run.stderr}")
        return False
    if slow := ", ".join(sorted(_SLOW_MODULES.intersection(run.stdout.splitlines()[-1].split()))):
        print(f"Import: FAILED: {module} loads {slow} at every start: import it inside the hooks")
        return False
    print("Import: loads nothing slow")
    return True


def _check_cases(subject: Subject, cases: Sequence[Case]) -> bool:
    target, totals = subject.target, Counter[str]()
    dtype = dtype_name(target.dtype)
    print(f"\nConformance, in {dtype} on the {target.device.kind} device", flush=True)
    order, unoffered = list(dict.fromkeys(case.op for case in cases)), []
    by_op = sorted(cases, key=lambda case: order.index(case.op))
    for op, group in groupby(by_op, lambda case: case.op):
        results = []
        with tqdm(list(group), leave=False, disable=None) as progress:
            for case in progress:
                progress.set_description(str(case))
                results.append(case.run(subject))
        counts = Counter(result.status for result in results)
        totals.update(counts)
        is_refused = any(" refuses: " in result.detail for result in results)
        if counts.keys() == {"skipped"} and not is_refused:
            unoffered.append(op)
            continue
        lines = [f"{op}: {', '.join(f'{n} {status}' for status, n in sorted(counts.items()))}"]
        lines += [f"FAILED {r.case}: {r.detail}" for r in results if r.status == "failed"]
        skips = Counter(result.detail for result in results if result.status == "skipped")
        lines += [f"{count} skipped: {reason}" for reason, count in skips.items()]
        print("  " + "\n    ".join(lines), flush=True)
    if unoffered:
        print(f"  not offered: {', '.join(unoffered)}")
    if totals.keys() == {"skipped"}:
        print("  FAILED: no case ran. If its kernels are for another device, name it with --device")
    return totals["passed"] > 0 and not totals["failed"]


def _print_timings(subject: Subject, ops: set[str]) -> None:
    row = "  {:<58} {:>4} {:>10} {:>10} {:>8}".format
    for index, timing in enumerate(time_kernels(subject, ops.__contains__)):
        if not index:
            print(
                f"\nMicroseconds a call, from Python. Attention writes, and reads {NUM_KEYS} keys"
            )
            print(row("op", "rows", "plugin", "reference", "speed-up"))
        times = (f"{1e6 * each:,.1f}" for each in (timing.seconds, timing.reference_seconds))
        label = f"{timing.op} [{timing.details}]" if timing.details else timing.op
        ratio = f"{timing.reference_seconds / timing.seconds:.2f}x"
        print(row(label, timing.num_rows, *times, ratio), flush=True)


def _check_generation(config: EngineConfig) -> bool:
    print(f"\nGeneration: a small random Llama on the {config.device} device", flush=True)
    try:
        fault = generation_fault(config)
    except Exception:
        fault = traceback.format_exc().strip()
    print(f"  FAILED: {fault}" if fault else "  every token agrees with the reference")
    return not fault


def _check_model(name: str, config: EngineConfig) -> bool:
    print(f"\nModel: {config.model or 'a small random Llama'}", flush=True)
    report = diagnose(config, verify=True, host=WeightCheckingHost.discover(config.force))
    supplied = dict.fromkeys(choice.need for choice in report.choices if choice.plugin == name)
    faults = [report.error] if report.error else []
    faults += [
        f"{proof.need} [{proof.details}], from plugin {proof.plugins}: {proof.reason}"
        for proof in report.proofs
        if proof.status == "failed"
    ]
    if not (supplied or faults):
        faults.append(f"nothing of {name}'s was chosen: `hotshoe doctor MODEL` says why")
    if supplied:
        print(f"  {name} supplies: {', '.join(supplied)}")
    if num_passed := sum(proof.status == "passed" for proof in report.proofs):
        print(f"  {num_passed} kernels agree with the reference on the model's own weights")
    for fault in faults:
        print(f"  FAILED: {fault}")
    return not faults
