"""A plugin cannot take the process down by being installed."""

import subprocess
import sys

import pytest
import torch

from hotshoe.errors import ConfigError, NoOfferError
from hotshoe.host import Host, mistakes
from hotshoe.spec import Add, ExecutorNeed, Offer, Target, hooks
from tests.host.fakes import host_of, offer, plugin_of, plugins_of
from tests.plugins.installing import install_plugin

HEADER = """
from hotshoe.spec import Offer, hookimpl
HOTSHOE_API_VERSION = 1
"""
WINNING_HOOK = """
@hookimpl
def hotshoe_kernels():
    yield Offer("mine", 1e9, object)
"""


@pytest.fixture
def discover(tmp_path, monkeypatch):
    def install_and_discover(source, force=None):
        monkeypatch.syspath_prepend(install_plugin(tmp_path, "mine", source))
        return Host.discover(force)

    yield install_and_discover
    sys.modules.pop("mine_plugin", None)


def status_of(host):
    return next(status for status in host.plugins.statuses if status.name == "mine")


def winner(host):
    device = host.open_device("cpu", threads=1)
    try:
        return host.kernel(Add(), Target(device, torch.float32)).plugin
    finally:
        device.close()


def test_a_plugin_is_found_by_its_entry_point(discover):
    host = discover(HEADER + WINNING_HOOK)
    assert (status_of(host).distribution, status_of(host).error) == ("mine_plugin 1.0", None)
    assert winner(host) == "mine"


@pytest.mark.parametrize(
    ("ending", "error"),
    [
        ("import no_such_driver", "ModuleNotFoundError: No module named 'no_such_driver'"),
        ("raise OSError('first\\nsecond')", "OSError: first second"),
        ("import sys; sys.exit('no GPU')", "SystemExit: no GPU"),
        ("def (", "SyntaxError"),
        ("x = 1\n1 / 0", "mine_plugin.py, line 9)"),
        ("HOTSHOE_API_VERSION = 99", "needs plugin API 99, and this Hotshoe has"),
        ("HOTSHOE_API_VERSION = 0", "upgrade the plugin"),
        ("HOTSHOE_API_VERSION = '1'", "must be a whole number, not '1'"),
        ("del HOTSHOE_API_VERSION", "add `HOTSHOE_API_VERSION = "),
        ("@hookimpl\ndef teleport(): pass", "there is no hook teleport: name it hotshoe_"),
        ("@hookimpl\ndef hotshoe_platform(): pass", "name it hotshoe_platforms"),
        ("def hotshoe_platforms(): pass", "mark it with @hookimpl"),
        ("@hookimpl\ndef hotshoe_models(colour): pass", "'colour': its arguments are need"),
        ("@hookimpl\ndef hotshoe_models(need=None): pass", "'need' a default"),
        ("@hookimpl(wrapper=True)\ndef hotshoe_models(): yield", "is a wrapper"),
    ],
)
def test_a_broken_plugin_is_one_line_and_none_of_its_hooks_run(discover, ending, error):
    host = discover(HEADER + WINNING_HOOK + ending)
    assert error in status_of(host).error
    assert "\n" not in status_of(host).error
    assert [status.name for status in host.plugins.statuses if status.error] == ["mine"]
    assert winner(host) != "mine"


@pytest.mark.parametrize(
    ("ending", "reason"),
    [
        ("raise RuntimeError('halfway')", "RuntimeError: halfway"),
        ("raise SystemExit(3)", "SystemExit: 3"),
        ("yield 'a kernel'", "must yield Offer and Refusal"),
        ("yield Offer('unscored', None, object)", "score"),
        ("yield Offer('unscored', float('nan'), object)", "score"),
        ("yield Offer('built', 1, object())", "build must be a function of no arguments"),
    ],
)
def test_a_hook_that_fails_loses_its_offers(discover, ending, reason):
    host = discover(f"{HEADER}{WINNING_HOOK}    {ending}")
    assert winner(host) != "mine"
    (choice,) = (choice for choice in host.choices if choice.need == "add")
    assert any(line.startswith("mine: ") and reason in line for line in choice.passed_over)


@pytest.mark.parametrize(
    ("hook", "reason"),
    [
        (lambda: offer("alone", 1), "must yield Offer and Refusal objects, not return one Offer"),
        (lambda: [Offer("forgetful", 1, lambda: None)], "it must return what it made"),
    ],
)
def test_a_result_of_the_wrong_kind_is_explained(hook, reason):
    with pytest.raises(NoOfferError, match=reason):
        host_of(mine=plugin_of(hotshoe_kernels=hook)).kernel(Add(), None)


def test_a_plugin_for_an_earlier_api_loads_until_that_is_dropped(discover, monkeypatch):
    monkeypatch.setattr(mistakes, "API_VERSION", 7)
    assert winner(discover(HEADER + WINNING_HOOK)) == "mine"
    monkeypatch.setattr(hooks, "OLDEST_API_VERSION", 2)
    assert "loads none before 2" in status_of(Host.discover()).error


def test_a_hook_of_a_later_api_can_be_optional(discover):
    later = "@hookimpl(optionalhook=True)\ndef hotshoe_teleporters(): pass"
    assert status_of(discover(HEADER + WINNING_HOOK + later)).hooks == ("hotshoe_kernels",)


@pytest.mark.parametrize(("listed", "loaded"), [("", []), (" quant, cpu,", ["cpu", "quant"])])
def test_the_environment_limits_which_plugins_are_imported(discover, monkeypatch, listed, loaded):
    monkeypatch.setenv("HOTSHOE_PLUGINS", listed)
    host = discover(HEADER + WINNING_HOOK)
    working = [status for status in host.plugins.statuses if not status.error]
    assert [each.name for each in working if not each.distribution.startswith("hotshoe ")] == loaded
    assert "mine_plugin" not in sys.modules
    assert winner(host) == ("cpu" if loaded else "reference")
    with pytest.raises(NoOfferError, match=r"HOTSHOE_PLUGINS leaves out .*mine"):
        host.open_device("mine")
    with pytest.raises(ConfigError, match="mine is not in use: HOTSHOE_PLUGINS leaves it out"):
        Host.discover({"add": "mine"})


def test_the_environment_cannot_name_a_plugin_that_is_not_installed(monkeypatch):
    monkeypatch.setenv("HOTSHOE_PLUGINS", "cpu,guff")
    with pytest.raises(ConfigError, match=r"names 'guff', which is not installed: .* gguf"):
        Host.discover()


def test_a_broken_plugin_cannot_be_forced(discover):
    with pytest.raises(ConfigError, match="cannot force add=mine"):
        discover("import no_such_driver", {"add": "mine"})


def test_the_second_plugin_of_one_name_is_refused():
    plugins = plugins_of(twin=plugin_of(hotshoe_kernels=lambda: [offer("first", 1)]))
    plugins.add("twin", lambda: plugin_of(hotshoe_kernels=lambda: [offer("second", 2)]))
    assert "another plugin is named twin" in plugins.statuses[1].error
    assert Host(plugins).kernel(Add(), None).value == "first"


def test_discovery_loads_neither_torch_nor_a_compiler():
    script = """
import sys
from hotshoe.host import Host
print(len(Host.discover().plugins.statuses) > 0, {"torch", "numba"} & set(sys.modules))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == "True set()\n", result.stderr


def test_a_missing_executor_of_hotshoes_own_comes_with_its_install_command():
    need = ExecutorNeed(2, "cpu", None)
    with pytest.raises(NoOfferError, match=r"hotshoe-ray .*`pip install \./plugins/ray`"):
        host_of().executor(need, "ray")
    for host, name in (host_of(ray=plugin_of()), "ray"), (host_of(), "slurm"):
        with pytest.raises(NoOfferError) as refusal:
            host.executor(need, name)
        assert "pip install" not in str(refusal.value)
