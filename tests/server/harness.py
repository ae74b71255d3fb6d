"""Runs `hotshoe serve` as a user would."""

import json
import os
import re
import socket
import ssl
import subprocess
import sys
import time
import warnings
from contextlib import contextmanager, suppress
from http.client import HTTPResponse
from pathlib import Path

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

HOTSHOE = [sys.executable, "-m", "hotshoe"]
PATIENCE = 180
_UNLIMITED = 2**60


def wait_for(condition, pause=0.005):
    """Poll until `condition()` is true, and return its value."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(pause)
    return value


def reply_on(connection: socket.socket) -> HTTPResponse:
    response = HTTPResponse(connection)
    response.begin()
    return response


def has_ended(process: psutil.Process) -> bool:
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def write_certificate(folder: Path) -> tuple[Path, Path]:
    """A self-signed one for 127.0.0.1, and its key."""
    certificate, key = folder / "cert.pem", folder / "key.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext"
    subprocess.run(
        [*request.split(), "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key],
        check=True,
        capture_output=True,
    )
    return certificate, key


class Server:
    def __init__(self, model: Path, log: Path, *flags: str, env=None):
        self.model, self._log = model, log
        command = [*HOTSHOE, "serve", str(model), "--port", "0", "--served-model-name", "tiny"]
        env = os.environ | (env or {})
        if inherited := os.environ.get("PYTHONPATH"):  # It may say which Hotshoe is under test.
            env["PYTHONPATH"] += os.pathsep + inherited
        with log.open("w") as stderr:
            self.process = subprocess.Popen(
                [*command, "--threads", "1", "--kv-cache-memory", "8M", *flags],
                stderr=stderr,
                env=env,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    @property
    def log(self) -> str:
        return self._log.read_text()

    @property
    def engine_process(self) -> psutil.Process:
        [child] = wait_for(self._engines)
        return child

    def _engines(self):
        """Not the children that compile grammars."""
        engines = []
        for child in psutil.Process(self.process.pid).children():
            with suppress(psutil.NoSuchProcess):
                if "hotshoe.server.engine_main" in child.cmdline():
                    engines.append(child)
        return engines

    def wait_until_ready(self, key=None, certificate=None):
        def announcement():
            assert self.process.poll() is None, self.log
            return re.search(r"at (https?://127.0.0.1:(\d+)\S*)/v1", self.log)

        self.url, port = wait_for(announcement, pause=0.02).groups()
        self.port = int(port)
        self.tls = ssl.create_default_context(cafile=certificate) if certificate else False
        headers = {"x-api-key": key} if key else {}
        self.http = httpx.Client(
            base_url=self.url, headers=headers, verify=self.tls, timeout=PATIENCE, trust_env=False
        )
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=key or "none",
            max_retries=0,
            http_client=openai.DefaultHttpxClient(verify=self.tls),
        )
        return self

    def complete(self, prompt, **options):
        # OpenAI has deprecated this route, which evaluation harnesses still rely on.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            return self.client.completions.create(model="tiny", prompt=prompt, **options)

    def chat(self, content="Hello", **options):
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
        return self.client.chat.completions.create(model="tiny", messages=messages, **options)

    def health(self) -> dict:
        return self.http.get("/health").raise_for_status().json()

    def stat(self, name: str) -> int:
        return self.health()["engine"][name]

    def wait_until_idle(self):
        def is_idle():
            health = self.health()
            counts = (health["engine"][f"num_{name}"] for name in ("running", "waiting"))
            return not (health["num_requests"] or any(counts))

        wait_for(is_idle)
        assert self.stat("num_used_blocks") == 0

    def metric(self, name: str, **labels) -> float:
        """The sum of the samples that have these labels."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [s for family in families for s in family.samples if s.name == f"hotshoe_{name}"]
        return sum(s.value for s in samples if labels.items() <= s.labels.items())

    def log_line(self, request_id: str) -> str:
        [line] = wait_for(lambda: re.findall(f".* id={re.escape(request_id)} .*", self.log))
        return line

    def connect(self) -> socket.socket:
        """A connection that takes in little until it is read."""
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.settimeout(PATIENCE)
        connection.connect(("127.0.0.1", self.port))
        return connection

    def post_part(self, body: dict, path="/v1/completions", withheld=0) -> socket.socket:
        """Send a request but for its last `withheld` bytes, and leave the rest to the caller."""
        data = json.dumps(body).encode()
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}"
        connection = self.connect()
        connection.sendall(head.encode() + b"\r\n\r\n" + data[: len(data) - withheld])
        return connection

    def post_and_hold(self, body: dict, path="/v1/completions") -> socket.socket:
        """Send a request, and leave the connection to the caller once the engine has it."""
        expected = self.health()["num_requests"] + 1
        connection = self.post_part(body, path)
        wait_for(lambda: self.health()["num_requests"] == expected)
        return connection

    def allow_steps(self, total: int = _UNLIMITED):
        """For the scripted model: how many steps it may have run since it started."""
        draft = self.model / "gate.draft"
        draft.write_text(str(total))
        draft.replace(self.model / "gate")

    @contextmanager
    def stalling_after(self, num_steps: int):
        """The scripted model stalls after this many more steps. Yields the count it stalls at."""
        total = self.stat("num_steps") + num_steps
        self.allow_steps(total)
        try:
            yield total
        finally:
            self.allow_steps()
