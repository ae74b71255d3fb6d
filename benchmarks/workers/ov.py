"""OpenVINO GenAI's ContinuousBatchingPipeline."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from itertools import count
from typing import Any

import numpy as np
import openvino  # type: ignore[import-not-found]
import openvino_genai as genai  # type: ignore[import-not-found]
from numpy.typing import NDArray

from benchmarks.workers.loop import Needs, serve

BLOCK_TOKENS = 32
MIN_BLOCKS = 64
GUESSES, LONGEST_MATCH = 5, 3


class OpenVino:
    def __init__(
        self,
        path: str,
        threads: int,
        lookup: bool,
        draft: str | None,
        step_tokens: int,
        properties: dict[str, Any],
    ) -> None:
        self._path, self._step_tokens = path, step_tokens
        self._lookup, self._draft = lookup, draft
        self._properties = {"INFERENCE_NUM_THREADS": threads, **properties}
        self._pipeline: Any = None
        self._built_for = (0, False)
        self._handles: dict[int, Any] = {}
        self._request_ids = count()
        self._held: list[Callable[[], None]] | None = None

    def prepare(self, needs: Needs) -> None:
        # It looks in its prefix cache only as a request is added. So that it computes a shared
        # prompt once, the other users wait for the first one's first token.
        self._held = [] if needs.shares_prefixes else None
        # The cache is sized now, so that it never grows on the clock.
        num_blocks = max(needs.num_users * (needs.max_length // BLOCK_TOKENS + 2), MIN_BLOCKS)
        if (num_blocks, needs.shares_prefixes) != self._built_for:
            self._built_for = num_blocks, needs.shares_prefixes
            self._pipeline = None  # Free the old weights first.
            scheduler = genai.SchedulerConfig()
            scheduler.num_kv_blocks, scheduler.enable_prefix_caching = self._built_for
            scheduler.max_num_batched_tokens = self._step_tokens
            properties = dict(self._properties)
            if self._lookup:
                properties["prompt_lookup"] = True
            if self._draft:
                properties["draft_model"] = genai.draft_model(
                    self._draft, "CPU", scheduler_config=scheduler, **self._properties
                )
            self._pipeline = genai.ContinuousBatchingPipeline(
                self._path, scheduler, "CPU", properties
            )

    def add(self, user: int, prompt: list[int], max_tokens: int, ignore_eos: bool) -> None:
        if self._held is not None and self._handles:
            self._held.append(partial(self.add, user, prompt, max_tokens, ignore_eos))
            return
        config = self._pipeline.get_config()
        config.max_new_tokens, config.ignore_eos, config.do_sample = max_tokens, ignore_eos, False
        if ignore_eos:
            config.stop_token_ids = set()
        if self._lookup or self._draft:
            config.num_assistant_tokens = GUESSES
        if self._lookup:
            config.max_ngram_size = LONGEST_MATCH
        tokens = openvino.Tensor(np.array([prompt], dtype=np.int64))
        self._handles[user] = self._pipeline.add_request(next(self._request_ids), tokens, config)

    def step(self) -> Iterator[tuple[int, list[int], bool]]:
        self._pipeline.step()
        for user, handle in list(self._handles.items()):
            tokens: list[int] = []
            while handle.can_read():
                for output in handle.read().values():
                    tokens += output.generated_ids
            ended = handle.get_status() != genai.GenerationStatus.RUNNING
            if ended:
                del self._handles[user]
            if tokens or ended:
                self._release()
                yield user, tokens, ended

    def _release(self) -> None:
        held, self._held = self._held or [], None
        for add in held:
            add()

    def logits(self, token_ids: list[int]) -> NDArray[np.float32]:
        """From the same export without the pipeline, which gives only tokens."""
        ids = np.array([token_ids], dtype=np.int64)
        self._request.reset_state()
        outputs = self._request.infer(
            {
                "input_ids": ids,
                "attention_mask": np.ones_like(ids),
                "position_ids": np.arange(len(token_ids), dtype=np.int64)[None],
                "beam_idx": np.zeros(1, dtype=np.int32),
            }
        )
        return np.asarray(outputs["logits"][0], dtype=np.float32)

    @cached_property
    def _request(self) -> Any:
        model = f"{self._path}/openvino_model.xml"
        return openvino.Core().compile_model(model, "CPU", self._properties).create_infer_request()


if __name__ == "__main__":
    serve(OpenVino)
