import anthropic
import pytest

from tests.server.collector import Collector
from tests.server.harness import Server, write_certificate
from tests.server.reciter import reciter_server
from tests.server.scripted import scripted_server


@pytest.fixture(scope="session")
def _tiny(tiny_model, tmp_path_factory):
    with Server(tiny_model, tmp_path_factory.mktemp("server") / "log") as server:
        yield server.wait_until_ready()


@pytest.fixture(scope="session")
def _scripted(tmp_path_factory):
    flags = [
        "--max-num-seqs",
        "2",
        "--max-num-batched-tokens",
        "16",
        "--allowed-host",
        "proxy.test",
    ]
    with scripted_server(tmp_path_factory.mktemp("scripted"), *flags) as server:
        yield server.wait_until_ready()


@pytest.fixture(scope="session")
def _reciter(tmp_path_factory):
    with reciter_server(tmp_path_factory.mktemp("reciter")) as server:
        server.wait_until_ready()
        server.anthropic = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)
        yield server


@pytest.fixture(scope="session")
def _deployed(tmp_path_factory):
    """As in production: set up by a file, with keys, TLS, a prefix, a template and traces."""
    folder = tmp_path_factory.mktemp("deployed")
    certificate, key = write_certificate(folder)
    template = "{% for message in messages %}\r\n{{ message.content }}{% endfor %}\r\n"
    (folder / "template").write_bytes(template.encode("utf-8-sig"))
    with Collector() as collector:
        (folder / "config.yaml").write_text(
            f"ssl-certfile: {certificate}\nssl-keyfile: {key}\nroot-path: /llm/\n"
            f"allowed-origins: [https://app.test]\nchat-template: {folder / 'template'}\n"
            f"otlp-traces-endpoint: {collector.url}\n"
        )
        with pytest.MonkeyPatch.context() as environment:
            environment.setenv("HOTSHOE_API_KEY", "first-secret second-secret\n")
            environment.setenv("OTEL_BSP_SCHEDULE_DELAY", "50")
            server = scripted_server(folder, "--config", str(folder / "config.yaml"))
        with server:
            server.collector = collector
            yield server.wait_until_ready("first-secret", certificate)


def _left_clean(server):
    yield server
    server.wait_until_idle()
    assert "Traceback" not in server.log


@pytest.fixture
def tiny(_tiny):
    yield from _left_clean(_tiny)


@pytest.fixture
def scripted(_scripted):
    yield from _left_clean(_scripted)


@pytest.fixture
def reciter(_reciter):
    yield from _left_clean(_reciter)


@pytest.fixture
def deployed(_deployed):
    yield from _left_clean(_deployed)
    assert "-secret" not in _deployed.log
