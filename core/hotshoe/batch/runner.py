"""Feeds a batch's requests to an engine in this process, and writes each result as it ends."""

import logging
from collections.abc import Iterator
from functools import partial
from reprlib import repr as brief

from hotshoe.batch.ledger import Entry
from hotshoe.batch.lines import parse_request
from hotshoe.batch.results import Results
from hotshoe.engine import Engine
from hotshoe.errors import EngineError, HotshoeError, RequestError
from hotshoe.frontend import Frontend
from hotshoe.generation import Dispatcher
from hotshoe.server.adapters import Catalog
from hotshoe.server.body import parse_body
from hotshoe.server.exchange import Exchange
from hotshoe.server.protocols import EXCHANGES, QUERIES, describe_error_at
from hotshoe.text.stream import join

logger = logging.getLogger("hotshoe")

_PIXEL_BYTES_A_SEQUENCE = 2**22


class Runner:
    def __init__(
        self, engine: Engine, frontend: Frontend, catalog: Catalog, results: Results
    ) -> None:
        self._engine = engine
        self._frontend = frontend
        self._catalog = catalog
        self._results = results
        self._dispatcher = Dispatcher(engine, frontend.tokenizer)
        self._open: dict[Exchange, tuple[Entry, str]] = {}
        self._finished: list[Exchange] = []
        self._num_sequences = 0

    def run(self, entries: Iterator[Entry], max_sequences: int) -> Iterator[None]:
        """Reads ahead only until `max_sequences` are open. Yields when results may have come."""
        while True:
            while self._num_sequences < max_sequences and (entry := next(entries, None)):
                self._begin(entry)
                yield
            if not self._open:
                return
            self._dispatcher.dispatch(self._engine.step())
            while self._finished:
                self._finish(self._finished.pop(0))
            yield

    def _begin(self, entry: Entry) -> None:
        url = ""
        try:
            request = parse_request(entry.data)
            url = request.url
            if entry.first_line != entry.line:
                raise RequestError(
                    f"line {entry.first_line} already has the custom_id {brief(entry.custom_id)}: "
                    "give each request its own"
                )
            if url not in EXCHANGES and url not in QUERIES:
                known = ", ".join([*EXCHANGES, *QUERIES])
                raise RequestError(f"the url {brief(url)} is not served: use one of {known}")
            body = parse_body(bytearray(request.body))
            if body.get("stream"):
                raise RequestError("a batch cannot stream: leave stream out", "stream")
            reply = self._catalog.read(EXCHANGES.get(url) or QUERIES[url], body, self._frontend)
        except Exception as error:  # One line must not end the run, and then every rerun.
            if not isinstance(error, HotshoeError):
                logger.exception("Line %d failed", entry.line)
            self._results.write(entry, *describe_error_at(url, error))
            return
        if isinstance(reply, Exchange):
            self._open[reply] = entry, url
            self._num_sequences += _size(reply)
            reply.generation.on_update = partial(self._note_if_done, reply)
            self._dispatcher.start(reply.generation)
        else:
            self._results.write(entry, 200, reply)

    def _note_if_done(self, exchange: Exchange) -> None:
        if exchange.generation.done:
            exchange.generation.on_update = lambda: None  # Ends the cycle through the exchange.
            self._finished.append(exchange)

    def _finish(self, exchange: Exchange) -> None:
        entry, url = self._open.pop(exchange)
        self._num_sequences -= _size(exchange)
        try:
            self._results.write(entry, 200, exchange.whole(join(exchange.generation.take())))
        except EngineError as error:
            self._results.write(entry, *describe_error_at(url, error))


def _size(exchange: Exchange) -> int:
    """In sequences. Large images count too, or a file of photos would fill memory."""
    jobs = exchange.generation.jobs
    num_bytes = sum(len(image.pixels) for job in jobs for image in job.images)
    return sum(job.params.n for job in jobs) + num_bytes // _PIXEL_BYTES_A_SEQUENCE
