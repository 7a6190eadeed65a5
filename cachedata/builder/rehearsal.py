"""Has the loops that an epoch will need compiled while the cache is being filled."""

from contextlib import closing

import numpy as np

from ..batching.batch import Batch, Task
from ..batching.pipeline import Pipeline
from ..kernels.buffers import BufferPool
from ..kernels.cpu import background
from ..kernels.runner import Runner
from ..runtime.log import ignoring_errors
from ..storage.memory import MemoryWriter
from ..tracing.plan import Plan
from ..tracing.planner import Planner

#: A shorter build, in seconds, leaves no time.
_WORTH_REHEARSING = 0.5
#: Enough samples to draw most of a policy's operations, unless they are large.
_SAMPLES, _MOST_BYTES = 32, 32 << 20


def rehearse(planner: Planner, plan: Plan) -> None:
    """Launch a batch of the probes, and drop it. That runs none of the user's code, and waits for no loop."""
    dataset, records = planner.sites.dataset, list(planner.records.values())
    is_long = planner.seconds_per_record * len(dataset) > _WORTH_REHEARSING
    if not (is_long and records and background.is_wanted()):
        return
    with ignoring_errors("rehearsing a batch"), closing(MemoryWriter()) as writer:
        record = min(records, key=lambda record: len(record.data))
        count = min(_SAMPLES, len(dataset), 1 + _MOST_BYTES // max(len(record.data), 1))
        store = writer.publish([record.schema], np.full(count, writer.append(record.data)), np.zeros(count))
        runner = Runner(BufferPool())
        runner.rehearses = True
        Batch(Pipeline(dataset, plan, store), Task(np.arange(count), 0, 0), runner).launch()
