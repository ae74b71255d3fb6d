"""What a user is told to run when a part of Hotshoe is not installed."""

PLUGIN_ABILITIES = {
    "gguf": "reads GGUF files",
    "quant": "reads quantized checkpoints and quantizes at load",
    "ray": "runs ranks and replicas on Ray",
}
"""Of the plugins that an option or a file can call for. `host.catalog` has those for hardware."""


def install_advice(requirement: str) -> str:
    return f"run `pip install {requirement}` in Hotshoe's repository"


def plugin_advice(name: str) -> str:
    return f"hotshoe-{name} {PLUGIN_ABILITIES[name]}: {install_advice(f'./plugins/{name}')}"
