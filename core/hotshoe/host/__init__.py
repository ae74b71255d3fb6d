"""Finds plugins, isolates their failures and chooses among their offers."""

from hotshoe.host.contest import Choice, need_label
from hotshoe.host.host import AttentionChoice, Chosen, Host
from hotshoe.host.plugins import (
    PLUGIN_FAILURES,
    HookFailure,
    Plugins,
    PluginStatus,
    describe_failure,
    locate_failure,
)
from hotshoe.host.trials import Prover, Trial, Verdict

__all__ = [
    "PLUGIN_FAILURES",
    "AttentionChoice",
    "Choice",
    "Chosen",
    "HookFailure",
    "Host",
    "PluginStatus",
    "Plugins",
    "Prover",
    "Trial",
    "Verdict",
    "describe_failure",
    "locate_failure",
    "need_label",
]
