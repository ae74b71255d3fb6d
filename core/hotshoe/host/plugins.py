"""The installed plugins. Whatever one does wrong becomes a status or a refusal."""

import logging
import os
import traceback
from collections.abc import Callable, Collection
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Any, Self

import pluggy

from hotshoe.errors import ConfigError
from hotshoe.host.mistakes import PluginMistake, check_hooks, check_version, checked_answers
from hotshoe.installing import PLUGIN_ABILITIES, plugin_advice
from hotshoe.spec import Offer, Refusal, hooks

logger = logging.getLogger("hotshoe")

# A module that calls sys.exit() as it is imported is as broken as one that raises.
PLUGIN_FAILURES = (Exception, SystemExit)

PLUGINS_VARIABLE = "HOTSHOE_PLUGINS"
_LEFT_OUT = f"{PLUGINS_VARIABLE} leaves it out"
_CORE = "hotshoe"


@dataclass(frozen=True)
class PluginStatus:
    name: str
    distribution: str
    error: str | None = None
    """Why it is not in use."""
    hooks: tuple[str, ...] = ()

    @property
    def is_broken(self) -> bool:
        return self.error not in (None, _LEFT_OUT)


class HookFailure(Refusal):
    """Stands in for the answers of a hook that raised."""


def describe_failure(error: BaseException) -> str:
    kind = "" if isinstance(error, PluginMistake) else f"{type(error).__name__}: "
    return " ".join(f"{kind}{error}".split())


def locate_failure(error: BaseException) -> str:
    """`describe_failure`, with the line that raised, for a plugin's author."""
    frames = traceback.extract_tb(error.__traceback__)
    # These say themselves where the fault is, and are raised from elsewhere.
    if not frames or isinstance(error, PluginMistake | SyntaxError):
        return describe_failure(error)
    return f"{describe_failure(error)} ({frames[-1].filename}, line {frames[-1].lineno})"


class Plugins:
    def __init__(self) -> None:
        self._manager = pluggy.PluginManager(hooks.ENTRY_POINT_GROUP)
        self._manager.add_hookspecs(hooks)
        self.statuses: list[PluginStatus] = []

    @classmethod
    def discover(cls) -> Self:
        """Those that `HOTSHOE_PLUGINS` names, or all if it is unset. Core's own always load."""
        plugins = cls()
        entries = sorted(entry_points(group=hooks.ENTRY_POINT_GROUP), key=lambda e: e.name)
        wanted = _wanted([entry.name for entry in entries])
        for entry in entries:
            distribution = f"{entry.dist.name} {entry.dist.version}" if entry.dist else ""
            if entry.name in wanted or (entry.dist and entry.dist.name == _CORE):
                plugins.add(entry.name, entry.load, distribution)
            else:
                plugins.statuses.append(PluginStatus(entry.name, distribution, _LEFT_OUT))
        return plugins

    def add(self, name: str, load: Callable[[], object], distribution: str = "") -> None:
        try:
            status = PluginStatus(name, distribution, hooks=self._register(name, load()))
        except PLUGIN_FAILURES as failure:
            status = PluginStatus(name, distribution, locate_failure(failure))
            logger.warning("Plugin %s is not in use: %s", name, status.error)
        self.statuses.append(status)

    def working(self, name: str) -> PluginStatus:
        """Raises `ConfigError` unless a plugin of this name is in use."""
        status = next((each for each in self.statuses if each.name == name), None)
        if status is None:
            names = ", ".join(each.name for each in self.statuses)
            raise ConfigError(f"there is no plugin {name!r}: the installed plugins are {names}")
        if status.error:
            raise ConfigError(f"plugin {name} is not in use: {status.error}")
        return status

    def absences(self) -> list[str]:
        """For when a need goes unmet: each plugin that was not asked."""
        left_out = ", ".join(each.name for each in self.statuses if each.error == _LEFT_OUT)
        broken = (each for each in self.statuses if each.is_broken)
        reasons = [f"{each.name} is not in use: {each.error}" for each in broken]
        return reasons + [f"{PLUGINS_VARIABLE} leaves out {left_out}"] * bool(left_out)

    def advice(self, name: str) -> list[str]:
        """How to install the plugin of this name, if it is Hotshoe's own and missing or broken."""
        is_there = any(each.name == name and not each.is_broken for each in self.statuses)
        return [plugin_advice(name)] if name in PLUGIN_ABILITIES and not is_there else []

    def ask(self, hook: str, **arguments: object) -> list[tuple[str, Offer[Any] | Refusal]]:
        """Every plugin's answers, each with the plugin's name."""
        answers: list[tuple[str, Offer[Any] | Refusal]] = []
        # One at a time: pluggy's own call would stop at the first plugin that raises.
        for impl in getattr(self._manager.hook, hook).get_hookimpls():
            try:
                own = checked_answers(impl.function(*(arguments[name] for name in impl.argnames)))
            except PLUGIN_FAILURES as failure:
                own = [HookFailure(impl.plugin_name, f"{hook} failed: {locate_failure(failure)}")]
            answers += [(impl.plugin_name, answer) for answer in own]
        return answers

    def _register(self, name: str, plugin: object) -> tuple[str, ...]:
        """Returns the hooks that it implements."""
        check_version(plugin)
        implemented = check_hooks(plugin, self._manager)
        if self._manager.has_plugin(name):
            raise PluginMistake(f"another plugin is named {name}: uninstall one of them")
        self._manager.register(plugin, name)
        return implemented


def _wanted(installed: Collection[str]) -> Collection[str]:
    if (listed := os.environ.get(PLUGINS_VARIABLE)) is None:
        return installed
    wanted = listed.replace(",", " ").split()
    if unknown := [name for name in wanted if name not in installed]:
        raise ConfigError(
            f"{PLUGINS_VARIABLE} names {unknown[0]!r}, which is not installed: the installed "
            f"plugins are {', '.join(installed)}"
        )
    return wanted
