"""Each page's examples, run in order on tiny models. Only the port and two paths are changed.

A server is started if an example calls it, or if `NUM_STARTED` counts it. Every
`hotshoe serve` is also rehearsed in this process, which opens no port and joins no cluster.
"""

import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack, chdir
from pathlib import Path

import pytest
import yaml
from msgspec.structs import replace

from hotshoe import LLM
from hotshoe.engine import Engine
from tests.docs.pages import PAGES, split_commands
from tests.docs.stand_ins import CHAT_MODEL, write_stand_ins
from tests.server.harness import PATIENCE, Server
from tests.server.rehearsal import rehearse

ADDRESS = re.compile(r"(?:localhost|127\.0\.0\.1):8000")
SERVE = re.compile(r"(?:\w+=\$\(.*?\) )?hotshoe serve ")
PLAIN_SERVER = f"hotshoe serve {CHAT_MODEL}"
# How many of a page's first servers. Its larger layouts cost seconds for each rank or replica.
NUM_STARTED = {"docs/caching.md": 1, "docs/replicas.md": 1, "docs/scaling.md": 2}
RUN_BY_SHELL = re.compile(r"cat |curl |(\w+=1 )?hotshoe (doctor|generate|run-batch)")
NOT_RUN = {
    "tests/install installs": r"(uv )?pip install |uv venv",
    "tests/kit writes, tests and checks plugins": r"hotshoe plugin |pytest acme",
    "tests/bench measures on smaller workloads": r"hotshoe bench |\S*python -m benchmarks\.",
    "they run the tests, or a server on a fixed port": r"make |HOTSHOE_TEST_\w+=\S+ pytest ",
    "the tests do not need these programs": r"docker |jq |lm_eval ",
}
# IPEX needs an environment of its own, and tests/kit runs the other two with their plugin.
OTHER_PAGES = "docs/ipex.md", "docs/plugins/testing.md", "docs/plugins/tutorial.md"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs")
    write_stand_ins(folder)
    return folder


@pytest.fixture(scope="module")
def address_of(folder):
    """Of the server that a command starts. Pages with the same command share one."""
    servers = {}

    def start(command):
        if command not in servers:
            servers[command] = stack.enter_context(server_of(command, folder))
        return f"127.0.0.1:{servers[command].wait_until_ready().port}"

    with ExitStack() as stack:
        yield start


def with_local_paths(text):
    return text.replace("/srv/", "").replace("~/", "")


def arguments_of(serve):
    return shlex.split(with_local_paths(SERVE.sub("", serve)), comments=True)


def server_of(command, folder):
    model, *flags = arguments_of(command)
    log = folder / f"{len(list(folder.glob('*.log')))}.log"
    return Server(model, log, "--served-model-name", model, *flags)


def print_a_reply(command, folder):
    with server_of(command, folder) as server:
        print(server.wait_until_ready().chat().choices[0].message.content)
        server.process.terminate()
        server.process.wait(PATIENCE)


def rehearse_and_load(command):
    for model in rehearse(*arguments_of(command)).settings.models:
        assert Path(model.config.model).exists(), "it would be downloaded: write a stand-in"
        if model.config.num_ranks == 1:
            Engine(replace(model.config, threads=1, kv_cache_memory=1 << 23)).close()


def run_in_shell(command):
    programs = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        ["sh", "-c", re.sub("^curl ", "curl --fail-with-body --noproxy '*' ", command)],
        env=os.environ | {"PATH": programs, "HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
        timeout=PATIENCE,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    print(done.stdout)


def examples_of(page):
    """A YAML file gives the command that uses it. `py` marks a fragment, which cannot run."""
    for language, text in page.blocks:
        if language == "python":
            yield language, text
        elif language == "sh":
            yield from ((language, command) for command in split_commands(text))
        elif language == "yaml" and text.startswith("# hotshoe serve --config"):
            command = text.splitlines()[0].removeprefix("# ")
            yield "sh", f"cat > {command.split()[-1]} <<'END'\n{text}END"
            yield "sh", command
        elif language == "yaml":
            yield "sh", next(yaml.safe_load_all(text))["spec"]["entrypoint"]


def is_run(language, text):
    return language == "python" or bool(SERVE.match(text) or RUN_BY_SHELL.match(text))


EXAMPLES = {name: list(examples_of(PAGES[name])) for name in PAGES if name not in OTHER_PAGES}
RUNNABLE = {name: [each for each in EXAMPLES[name] if is_run(*each)] for name in EXAMPLES}
# What a page's examples print. Those of the other pages need only to succeed.
PRINTED = {
    "README.md": "^k",
    "docs/api.md": "^k\nk\n",
    "docs/caching.md": "^k\n",
    "docs/embeddings.md": r'"embedding":\[.*\n\[.*\]\n[-\d.e]+\n[-\d.e]+\n',
    "docs/install.md": "Plugins\n",
    "docs/lora.md": '"model":"sql"',
    "docs/migrating.md": '"content":"k"',
    "docs/python.md": 'get_weather {"city": ?""}\nk\n',
    "docs/replicas.md": "^k\n",
    "docs/scaling.md": "^k\nk\n",
    "docs/structured-output.md": "name='' age=.*\n(posi|nega)tive\n",
    "docs/tools.md": "^k\n",
}


def test_no_example_is_left_out_without_a_reason():
    left_out = [each[1] for examples in EXAMPLES.values() for each in examples if not is_run(*each)]
    assert [text for text in left_out if not re.match("|".join(NOT_RUN.values()), text)] == []


@pytest.mark.parametrize("name", [name for name in RUNNABLE if RUNNABLE[name] or name in PRINTED])
def test_the_examples_run(folder, address_of, capsys, monkeypatch, name):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    serve, names, num_to_start = PLAIN_SERVER, {}, NUM_STARTED.get(name, 0)
    with chdir(folder), ExitStack() as models:
        for language, text in RUNNABLE[name]:
            if SERVE.match(text):
                serve = text
                # First, so that no server has to compile kernels within its time to start.
                rehearse_and_load(serve)
                if num_to_start:
                    num_to_start -= 1
                    print_a_reply(serve, folder)
                continue
            if ADDRESS.search(text):
                text = ADDRESS.sub(address_of(serve), text)
            if language == "sh":
                run_in_shell(text)
                continue
            exec(compile(with_local_paths(text), name, "exec"), names)
            for value in names.values():
                if isinstance(value, LLM):
                    models.callback(value.close)
    assert re.search(PRINTED.get(name, ""), capsys.readouterr().out)
