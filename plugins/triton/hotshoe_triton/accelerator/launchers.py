"""Chooses how to launch Triton kernels, by trying each way on a small one."""

import logging
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from subprocess import CalledProcessError

import torch

from hotshoe.spec import ConfigError, Device
from hotshoe_triton.gpu import Launcher

logger = logging.getLogger("hotshoe")

Maker = Callable[[], Launcher | str]
"""Gives a launcher, or the reason why it cannot."""

_WIDTH = 32
_LONGEST_ERROR = 300


def first_working(makers: Mapping[str, Maker], device: Device) -> tuple[str, Launcher | str]:
    """A description of the launcher, and the launcher or why there is none."""
    if not find_spec("triton"):
        return "no Triton", (
            f"Triton is not installed: reinstall PyTorch's {device.kind.upper()} build with its "
            "dependencies, which include the release of Triton that matches it"
        )
    reasons: list[str] = []
    for name, make in makers.items():
        launcher = _tried(make, device)
        if isinstance(launcher, str):
            reasons.append(f"the {name} launcher does not work ({launcher})")
            continue
        if reasons:
            logger.warning("Using the %s launcher, since %s", name, " and ".join(reasons))
        from triton import __version__

        return f"Triton {__version__}, through the {name} launcher", launcher
    return "no launcher", " and ".join(reasons)


def _tried(make: Maker, device: Device) -> Launcher | str:
    try:
        launcher = make()
        if not isinstance(launcher, str):
            _run_trial(launcher, device)
    except CalledProcessError as error:
        return (
            f"Triton could not build it with {error.cmd[0]}: install the headers of Python "
            "(python3-dev) and, for an Intel GPU, of Level Zero (libze-dev)"
        )
    except ConfigError:
        raise
    except Exception as error:  # Compilers and drivers raise every kind.
        return " ".join(f"{type(error).__name__}: {error}".split())[:_LONGEST_ERROR]
    return launcher


def _run_trial(launch: Launcher, device: Device) -> None:
    """Raise, unless each kind of argument reaches a kernel."""
    from hotshoe_triton.accelerator.kernels import trial

    out, found = device.allocate((2 * _WIDTH,), torch.float32), torch.empty(2 * _WIDTH)
    arguments = {"out": out, "small": -7, "unit": 1, "large": 2**40, "scale": 0.5, "WIDTH": _WIDTH}
    launch(trial, (2,), arguments, num_warps=1, enable_fp_fusion=True)
    device.copy_to_host(found, out)
    if not found.equal((torch.arange(2 * _WIDTH) - 3) * 0.5):
        raise RuntimeError("a trial kernel gave the wrong result")
