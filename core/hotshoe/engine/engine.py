"""The loop's one turn: schedule, run, sample, update."""

import random
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

from hotshoe.checkpoint import open_checkpoint
from hotshoe.config import EngineConfig
from hotshoe.engine.assembly import assemble
from hotshoe.engine.ranks.start import start_ranks
from hotshoe.engine.sequence import Sequence
from hotshoe.engine.stepper import Pending
from hotshoe.host import Host
from hotshoe.messages import Adapter, EngineOutput, EngineRequest, EngineStats

_NO_MEMORY = "another program has taken the memory that the KV cache counted on: free some"


class Engine:
    """Runs validated requests, one step at a time, on the caller's thread."""

    def __init__(self, config: EngineConfig, host: Host | None = None) -> None:
        self.config = config
        self.host = host or Host.discover(config.force)
        checkpoint = open_checkpoint(self.host, config)
        self.team, self.device = start_ranks(config, self.host, checkpoint)
        try:
            parts = assemble(config, self.host, self.device, checkpoint, self.team)
        except BaseException:
            self.team.close()
            self.device.close()
            raise
        self.model, self.info = parts.model, parts.model.info
        self._scheduler, self._stepper = parts.scheduler, parts.stepper
        self._constraints, self._adapters = parts.constraints, parts.adapters
        self._unfinished: dict[int, dict[int, Sequence]] = {}
        self._seeds = random.Random(config.seed)
        self._num_steps = 0
        self._under_way: Pending | None = None
        self._unsent: list[EngineOutput] = []
        """Tokens that sequences already have must outlast an exception later in the step."""

    @property
    def has_work(self) -> bool:
        return bool(self._unfinished or self._unsent)

    def add_request(self, request: EngineRequest) -> None:
        seed = self._seeds.getrandbits(64) if request.params.seed is None else request.params.seed
        self._unfinished[request.request_id] = choices = {}
        for choice in range(request.params.n):
            choices[choice] = Sequence(request, choice, seed, self.info)
            # The prompt is scored once, by whichever choice gets there first.
            choices[choice].prompt_logprobs = choices[0].prompt_logprobs
        self._constraints.add(request, choices.values())
        if request.request_id not in self._constraints.compiling:
            for sequence in choices.values():
                self._scheduler.add(sequence)

    def abort(self, request_id: int, choice: int | None = None) -> None:
        """Drop one choice of a request, or all of them. No output follows."""
        choices = self._unfinished.get(request_id, {})
        for each in list(choices) if choice is None else choices.keys() & {choice}:
            sequence = choices.pop(each)
            sequence.is_dropped = True
            if request_id not in self._constraints.compiling:
                self._scheduler.remove(sequence)
        if not choices:
            self._constraints.cancel(request_id)
            self._unfinished.pop(request_id, None)

    def load_adapter(self, adapter: Adapter) -> Future[Any]:
        """Read it ahead of any request, to learn whether it suits the model."""
        return self._adapters.fetch(adapter)

    def forget_adapter(self, digest: str) -> None:
        """Free its host memory, unless a request that waits may still need it."""
        requests = (s.request for choices in self._unfinished.values() for s in choices.values())
        if not any(r.adapter and r.adapter.digest == digest for r in requests):
            self._adapters.forget(digest)

    def step(self) -> list[EngineOutput]:
        try:
            self._admit_compiled()
            self._supply()
            self._step()
        except BaseException:
            # After Ctrl-C, say, the cache may name blocks that were never written.
            self._under_way = None
            self._stepper.restart()
            self._scheduler.restart()
            raise
        outputs, self._unsent = self._unsent, []
        return outputs

    def idle_work(self) -> Iterator[None]:
        """Each item is a moment's work that speeds later requests. Drop it when one comes."""
        if not self.has_work:
            yield from self.model.toucher.pieces(self.model.blocks)

    def stats(self) -> EngineStats:
        scheduler = self._scheduler
        num_compiling = sum(len(self._unfinished[each]) for each in self._constraints.compiling)
        num_guesses, num_right_guesses = self._stepper.count_guesses()
        return EngineStats(
            num_steps=self._num_steps,
            num_running=len(scheduler.running),
            num_waiting=len(scheduler.waiting) + num_compiling,
            num_preemptions=scheduler.num_preemptions,
            num_blocks=self.model.capacity.num_blocks,
            num_used_blocks=scheduler.blocks.num_used,
            num_cached_blocks=scheduler.blocks.num_cached,
            block_bytes=self.model.capacity.block_bytes,
            num_guesses=num_guesses,
            num_right_guesses=num_right_guesses,
        )

    def close(self) -> None:
        self._constraints.close()
        self._adapters.close()
        self.model.tiers.close()
        self.team.close()
        self.device.close()

    def _admit_compiled(self) -> None:
        """Queue the requests whose grammars are ready."""
        scheduler = self._scheduler
        idle = not (scheduler.running or scheduler.waiting)
        for request_id, matcher in self._constraints.take_compiled(idle):
            if isinstance(matcher, str):
                self._unsent += [
                    EngineOutput(request_id, choice, [], finish_reason="error", error=matcher)
                    for choice in self._unfinished.pop(request_id)
                ]
                continue
            for sequence in self._unfinished[request_id].values():
                sequence.matcher = matcher.deep_copy()
                scheduler.add(sequence)

    def _supply(self) -> None:
        scheduler = self._scheduler
        for supplier in scheduler.suppliers:
            for sequence, reason in supplier.advance(scheduler.running, scheduler.waiting).items():
                self._fail(sequence, reason)

    def _step(self) -> None:
        """On an asynchronous device, a step is launched before the last one's outputs are read."""
        if chunks := self._scheduler.schedule():
            fetch = self._stepper.launch(chunks, overlapped=bool(self._under_way))
            self._num_steps += 1
            self._finish_step()
            self._under_way = fetch()
            if self._under_way.urgent or not self.device.asynchronous:
                self._finish_step()
        elif self._under_way:
            self._finish_step()
        else:
            self._fail_stuck_sequence()

    def _finish_step(self) -> None:
        pending, self._under_way = self._under_way, None
        for output in pending.outputs() if pending else ():
            self._unsent.append(output)
            if output.finish_reason:
                self.abort(output.request_id, output.choice)

    def _fail_stuck_sequence(self) -> None:
        """Nothing runs, and yet there is no room for the next in line."""
        if self._scheduler.running or self.model.blocks.wait_for_load():
            return
        if sequence := self._scheduler.next_waiting():
            self._fail(sequence, _NO_MEMORY)

    def _fail(self, sequence: Sequence, reason: str) -> None:
        ids = sequence.request.request_id, sequence.choice
        self.abort(*ids)
        self._unsent.append(EngineOutput(*ids, [], finish_reason="error", error=reason))
