"""What the next start remembers."""

import faulthandler
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from hotshoe import reference
from hotshoe.errors import EngineError
from hotshoe.host import Host, Plugins
from hotshoe.proof import identity, prove_on_first_use
from hotshoe.proof.examiner import Examiner
from hotshoe.spec import RmsNorm, Target
from tests.proof import flaky_plugin


def start(*, version="1.0", width=16, dtype=torch.float32, prover=None):
    """Choose one kernel as an engine would. Returns its plugin, and the verdict."""
    plugins = Plugins()
    plugins.add("reference", lambda: reference)
    plugins.add("flaky", lambda: flaky_plugin, f"flaky {version}")
    host = Host(plugins)
    host.prover = prover
    device = host.open_device("flaky", threads=1)
    prove_on_first_use(host, device)
    chosen = host.kernel(RmsNorm(torch.rand(width), 1e-5), Target(device, dtype))
    (verdict,) = host.prover.verdicts
    return chosen.plugin, verdict


def outcome(**options):
    plugin, verdict = start(**options)
    return plugin, verdict.cached


def test_a_verdict_lasts_until_something_that_matters_changes(proofs, monkeypatch):
    monkeypatch.setenv("FAULTS", "rms_norm=wrong")
    assert outcome() == ("reference", False)
    monkeypatch.delenv("FAULTS")
    assert outcome() == ("reference", True)
    for change in ({"version": "1.1"}, {"width": 32}, {"dtype": torch.bfloat16}):
        assert outcome(**change) == ("flaky", False)
    with monkeypatch.context() as patch:
        patch.setenv("FINGERPRINT", "driver 2")
        assert outcome() == ("flaky", False)
    with monkeypatch.context() as patch:
        patch.setattr(identity, "_CORE", "another release")
        assert outcome() == ("flaky", False)
    assert outcome(prover=Examiner(afresh=True)) == ("flaky", False)
    assert outcome() == ("flaky", True)


def test_a_lack_of_memory_or_an_interrupt_is_not_remembered(proofs, monkeypatch):
    monkeypatch.setenv("FAULTS", "rms_norm=out of memory")
    plugin, verdict = start()
    assert plugin == "reference" and "OutOfMemoryError" in verdict.reason
    monkeypatch.setenv("FAULTS", "rms_norm=interrupted")
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            start()
    monkeypatch.delenv("FAULTS")
    assert outcome() == ("flaky", False)


def test_a_kernel_that_breaks_the_device_stops_this_start_and_not_the_next(proofs, monkeypatch):
    monkeypatch.setenv("FAULTS", "rms_norm=poison")
    with pytest.raises(EngineError, match=r"rms_norm .* illegal memory access.* Start again"):
        start()
    assert outcome() == ("reference", True)


@pytest.mark.parametrize("damage", [b"", b'{"status":"pas', b"\xff\x00", b'{"status":"maybe"}'])
def test_a_damaged_entry_is_proved_again(proofs, damage):
    start()
    (entry,) = proofs.glob("*.json")
    entry.write_bytes(damage)
    assert [outcome(), outcome()] == [("flaky", False), ("flaky", True)]


def test_a_cache_that_cannot_be_written_costs_only_time(proofs, monkeypatch, caplog):
    proofs.parent.touch()
    monkeypatch.setenv("FAULTS", "rms_norm=wrong")
    assert outcome() == outcome() == ("reference", False)
    assert caplog.text.count("set HOTSHOE_CACHE_DIR") == 2


def test_engines_that_start_together_prove_a_kernel_once(proofs):
    with ThreadPoolExecutor(4) as pool:
        outcomes = sorted(pool.map(lambda _: outcome(), range(4)))
    assert outcomes == [("flaky", False)] + [("flaky", True)] * 3


def die(fault):
    """Start in a child process, which does not survive. Returns the signal that ended it."""
    if not (child := os.fork()):
        try:
            faulthandler.disable()  # pytest's.
            os.environ["FAULTS"] = f"rms_norm={fault}"
            start()
        finally:
            os._exit(0)
    return -os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
class TestAProcessThatDies:
    def test_a_crash_is_avoided_until_verify_clears_it(self, proofs):
        assert die("crash") == signal.SIGSEGV
        plugin, verdict = start()
        assert (plugin, verdict.reason) == ("reference", "crashed the process: Segmentation fault")
        assert outcome(prover=Examiner(afresh=True)) == ("flaky", False)
        assert outcome() == ("flaky", True)

    def test_kills_are_not_held_against_the_kernel(self, proofs, caplog):
        assert die("killed") == die("killed") == signal.SIGKILL
        assert [outcome(), outcome()] == [("flaky", False), ("flaky", True)]
        assert caplog.text.count("pass `--force rms_norm=reference`") == 1

    def test_a_hang_is_avoided(self, proofs, monkeypatch):
        monkeypatch.setattr("hotshoe.proof.ledger._HANG_SECONDS", 0)
        assert die("hung") == signal.SIGKILL
        plugin, verdict = start()
        assert (plugin, verdict.reason) == ("reference", "hung for over 0 s")


def test_a_device_without_a_fingerprint_imports_none_of_this(tiny_model):
    program = (
        "import sys, hotshoe\n"
        "hotshoe.LLM(sys.argv[1], force={'platform': 'reference'})\n"
        "assert 'hotshoe.proof' in sys.modules and 'hotshoe.testing' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, tiny_model], check=True)
