"""Runs `hotshoe serve` as far as the point where it would bind a port and load a model."""

from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from hotshoe.cli.app import app


def rehearse(*flags, **env):
    """Returns what the command would have started the server with."""
    seen = SimpleNamespace(kill=lambda: None)

    def note(*names):
        return lambda *values: vars(seen).update(zip(names, values, strict=True)) or seen

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hotshoe.cli.serve.Listener", note("host", "port"))
        patch.setattr("hotshoe.cli.serve.EngineProcess", note("engine"))
        patch.setattr("hotshoe.server.run.run_server", note("_", "_", "settings"))
        patch.setattr("hotshoe.server.run.run_replicated", note("address", "_", "settings"))
        patch.setattr("hotshoe.cli.serve.log_to_stderr", note("log_level"))
        patch.setattr("signal.signal", note("_", "_"))
        result = CliRunner().invoke(app, ["serve", *flags], env=env, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return seen
