"""Texts, and pairs of them, as sentence-transformers gives them to a model."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import itemgetter

from tokenizers import normalizers

from hotshoe.text.tokenizer import encode_all, load_backend

_TEXTS_AT_ONCE = 64


class InputTokenizer:
    """Texts are encoded bare and framed afterwards, so that truncation spares the markers."""

    def __init__(self, definition: str, lower_case: bool) -> None:
        self._backend = backend = load_backend(definition)
        if lower_case:
            steps = [normalizers.Lowercase(), backend.normalizer]
            backend.normalizer = normalizers.Sequence([each for each in steps if each is not None])
        self._before, self._after = self._markers(None)
        self.num_markers = len(self._before) + len(self._after)

    def encode(self, texts: Sequence[str], param: str) -> Iterator[list[int]]:
        """A few at a time: tokenizing takes a hundred times a text's size in memory."""
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            yield from encode_all(
                self._backend, texts[start : start + _TEXTS_AT_ONCE], False, param
            )

    def framed(self, ids: list[int], keep: int | None) -> list[int]:
        """At most `keep` tokens, markers included."""
        return [*self._before, *ids[: keep and keep - self.num_markers], *self._after]

    def unframed(self, ids: Sequence[int]) -> list[int] | None:
        """What lies between the markers. None if they are missing."""
        bare = list(ids[len(self._before) : len(ids) - len(self._after)])
        return bare if self.framed(bare, None) == list(ids) else None

    def prompt_length(self, prompt: str) -> int:
        """With the markers before it."""
        return len(self._before) + len(next(self.encode([prompt], "prompt_name")))

    def _markers(self, second: str | None) -> list[list[int]]:
        """What comes before, between and after a text and any `second` one."""
        encoding = self._backend.encode("a", second)
        markers: list[list[int]] = [[]]
        tokens = zip(encoding.sequence_ids, encoding.ids, strict=True)
        for text, run in groupby(tokens, itemgetter(0)):
            if text is None:
                markers[-1] = [token_id for _, token_id in run]
            else:
                markers.append([])
        return markers


class PairTokenizer(InputTokenizer):
    def __init__(self, definition: str, lower_case: bool) -> None:
        super().__init__(definition, lower_case)
        self._before, self._between, self._after = self._markers("a")
        self.num_markers = len(self._before) + len(self._between) + len(self._after)
        segments = self._backend.encode("a", "a").type_ids
        first_length = len(next(self.encode(["a"], "query")))
        self._first_segment_markers = segments.index(1) - first_length if 1 in segments else None

    def paired(
        self, first: list[int], second: list[int], keep: int | None
    ) -> tuple[list[int], int | None]:
        """The ids, and where their second segment starts. The longer text is cut first."""
        if keep is not None:
            room = keep - self.num_markers
            half = (room + (len(first) > len(second))) // 2
            first = first[: max(half, room - len(second))]
            second = second[: room - len(first)]
        ids = [*self._before, *first, *self._between, *second, *self._after]
        markers = self._first_segment_markers
        return ids, None if markers is None else markers + len(first)
