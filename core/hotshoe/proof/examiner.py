"""Runs each proof once, and remembers what came of it."""

import logging
from contextlib import nullcontext
from unittest import SkipTest

import torch
from torch import Tensor

from hotshoe.errors import EngineError, HotshoeError
from hotshoe.host import PLUGIN_FAILURES, Trial, Verdict, describe_failure, need_label
from hotshoe.proof.checks import NoComparisonError, check
from hotshoe.proof.identity import trial_key
from hotshoe.proof.ledger import Finding, Ledger
from hotshoe.spec import Device
from hotshoe.testing import ConformanceError
from hotshoe.testing.conformance.buffers import download

logger = logging.getLogger("hotshoe")

_LONGEST_REASON = 400
"""A compiler's error can quote a whole kernel."""


class Examiner:
    """With `afresh`, cached verdicts are replaced and not read."""

    def __init__(self, *, afresh: bool = False) -> None:
        self._afresh = afresh
        self._ledger = Ledger()
        self._verdicts: dict[str, Verdict] = {}

    @property
    def verdicts(self) -> list[Verdict]:
        return list(self._verdicts.values())

    def judge(self, trial: Trial) -> Verdict:
        fingerprint = trial.target.device.fingerprint()
        key = trial_key(trial, fingerprint)
        if key not in self._verdicts:
            finding, cached = self._find(trial, None if fingerprint is None else key)
            name, details = trial.need.name, trial.need.describe()
            self._verdicts[key] = Verdict(
                name, details, trial.plugins, finding.status, finding.reason, cached
            )
            if finding.status == "failed":
                logger.error(
                    "%s FAILED ITS PROOF and is not used: %s. Please report this; "
                    "`hotshoe doctor MODEL --verify` tries it again",
                    *(_title(trial), finding.reason),
                )
            elif finding.status == "unproved":
                logger.warning("%s is used unproved: %s", _title(trial), finding.reason)
        return self._verdicts[key]

    def _find(self, trial: Trial, key: str | None) -> tuple[Finding, bool]:
        """The finding, and whether it was cached."""
        if key is None:
            return self._examine(trial, None), False
        ledger = self._ledger
        # A read-only cache can be read, though not locked.
        if not self._afresh and (known := ledger.read(key)):
            return known, True
        with ledger.lock(key) as held:
            known = ledger.read(key) or (ledger.read_death(key) if held else None)
            if known and not self._afresh:
                return known, True
            if held and not known and ledger.was_cut_short(key):
                logger.warning(
                    "%s was in its proof when an earlier start ended. If that start ended by "
                    "itself, or hung, pass `--force %s=reference`",
                    *(_title(trial), trial.need.name),
                )
            with ledger.attempt(key) if held else nullcontext():
                return self._examine(trial, key), False

    def _examine(self, trial: Trial, key: str | None) -> Finding:
        """Only a result that would come again is cached, under `key`."""
        device = trial.target.device
        # Made now, while there is memory. A fault of earlier work surfaces here, unblamed.
        probe = device.upload(torch.ones(1))
        download(device, probe)
        logger.info("%s is compared with the reference", _title(trial))
        kernels = []
        try:
            kernels = [offer.build() for _, offer in trial.bids]
            check(trial)
            finding = Finding("passed")
        except ConformanceError as fault:
            finding = Finding("failed", str(fault))
        except NoComparisonError as reason:
            return Finding("unproved", str(reason))
        except SkipTest as reason:
            return Finding("failed", f"its proof {reason}")
        except PLUGIN_FAILURES as error:
            raised = f"raised {describe_failure(error)[:_LONGEST_REASON]}"
            if not _survives(device, probe):
                self._remember(key, Finding("failed", f"broke the device: {raised}"))
                raise EngineError(
                    f"{_title(trial)} {raised}, and the device now fails every call. Start "
                    f"again to run without it, or pass `--force {trial.need.name}=reference`"
                ) from error
            # From a build, such an error is meant to stop the engine.
            if isinstance(error, HotshoeError) and not kernels:
                raise
            # It may have lacked memory, disk or a compiler, so the next start tries again.
            return Finding("failed", raised)
        self._remember(key, finding)
        return finding

    def _remember(self, key: str | None, finding: Finding) -> None:
        if key:
            self._ledger.write(key, finding)


def _title(trial: Trial) -> str:
    return f"The {need_label(trial.need.name, trial.need.describe())} of plugin {trial.plugins}"


def _survives(device: Device, probe: Tensor) -> bool:
    """After some faults, such as a wild address, a GPU's context is lost until the process ends."""
    try:
        download(device, probe)
    except PLUGIN_FAILURES:
        return False
    return True
