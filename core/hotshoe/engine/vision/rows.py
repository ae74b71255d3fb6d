"""The tokens of images as rows of a step."""

from dataclasses import replace

import numpy as np
import torch

from hotshoe.engine.batch import Batch, ImagePart, StepInput
from hotshoe.engine.sequence import Chunk
from hotshoe.engine.staging import Staging
from hotshoe.engine.vision.gallery import Gallery
from hotshoe.spec import GridPositions, ImageRows, Step, Target


def positions_of(chunk: Chunk) -> list[int]:
    """An image's tokens share a position, and the text goes on from past its longer side."""
    positions: list[int] = []
    done, lag = chunk.start, 0
    for image in chunk.sequence.request.images:
        positions += range(done - lag, min(image.start, chunk.end) - lag)
        positions += [image.start - lag] * (min(image.end, chunk.end) - max(image.start, done))
        done = max(done, image.end)
        lag += image.num_tokens - max(image.height, image.width)
    return [*positions, *range(done - lag, chunk.end - lag)]


class ImageSteps(StepInput):
    def __init__(self, gallery: Gallery, target: Target, num_rows: int, width: int) -> None:
        self.gallery = gallery
        self._device = target.device
        self._num_rows = num_rows
        arrays = dict.fromkeys(("sources", "rows", "columns"), (torch.int32, (num_rows,)))
        self._staging = Staging(self._device, arrays)
        self._embeddings = self._device.allocate((2 * num_rows, width), target.activation_dtype)

    def gather(self, chunks: list[Chunk], batch: Batch) -> None:
        for chunk, first_row in zip(chunks, batch.query_starts, strict=False):
            if not (images := chunk.sequence.request.images):
                continue
            batch.positions[first_row : first_row + chunk.end - chunk.start] = positions_of(chunk)
            for image in images:
                start, end = max(chunk.start, image.start), min(chunk.end, image.end)
                if start < end:
                    embeddings = self.gallery.read(chunk.sequence, image, start, end)
                    row, offset = first_row + start - chunk.start, start - image.start
                    batch.image_parts.append(ImagePart(row, embeddings, offset, image.width))
                    batch.eager = True
            if chunk.end >= images[-1].end:
                self.gallery.release(chunk.sequence)

    def stage(self, batch: Batch, step: Step) -> Step:
        if not batch.image_parts:
            return step
        sources, rows, columns = self._staging.arrays.values()
        sources.host[:] = np.arange(self._num_rows)
        rows.host[:] = columns.host[:] = 0
        for row, embeddings, offset, width in batch.image_parts:
            span = slice(row, row + len(embeddings))
            self._device.copy_to_device(self._embeddings[self._num_rows :][span], embeddings)
            sources.host[span] += self._num_rows
            places = np.arange(len(embeddings)) + offset
            rows.host[span], columns.host[span] = np.divmod(places, width)
        self._staging.to_device()
        positions = GridPositions(step.positions.host, step.positions.device, rows, columns)
        return replace(step, positions=positions, images=ImageRows(self._embeddings, sources))
