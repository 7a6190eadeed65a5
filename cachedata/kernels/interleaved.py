"""A batch of images that come from several sources."""

from dataclasses import dataclass

import numpy as np
import torch

from .primitives import PendingImages
from .runner import Runner
from .threads import Job


@dataclass
class InterleavedImages:
    """PendingImages of one shape, dtype and layout, each with the rows that it has in a batch of `count`."""

    parts: list[tuple[np.ndarray, PendingImages]]
    count: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.count, *self.parts[0][1].shape[1:]

    @property
    def dtype(self) -> torch.dtype:
        return self.parts[0][1].dtype

    @property
    def planar(self) -> bool:
        return self.parts[0][1].last_window.planar

    def part(self, samples: slice) -> "InterleavedImages":
        """Return a span of the batch. Each part's rows ascend."""
        spans = (
            (slice(*rows.searchsorted([samples.start, samples.stop])), rows, p) for rows, p in self.parts
        )
        parts = [(rows[span] - samples.start, p.part(span)) for span, rows, p in spans if len(rows[span])]
        return InterleavedImages(parts, samples.stop - samples.start)

    def launch(self, runner: Runner) -> tuple[torch.Tensor, list[Job]]:
        """Start the kernels, which write straight into the batch."""
        count, channels, *size = self.shape
        out = runner.allocate(np.array(size)[:, None].repeat(count, 1), channels, self.dtype, self.planar)
        started = (runner.launch(part.source, part.passes, out.part(rows)) for rows, part in self.parts)
        return out.stacked(out.data), [job for _, jobs in started for job in jobs]
