"""The loader: order, prefetch, workers and device transfer.

A state holds where the generators were, never the order, so a sampler has to repeat itself. It follows the
iterator that was used last, but for a look at one batch. Prefetched batches count as not done. Loaders that
were saved together share one copy of torch's generator, so all their states must be loaded before iterating.
After an epoch's last batch, `set_epoch` with that epoch's number runs it again, and only the loader's warns.

At an epoch's end Lightning tells only the sampler which epoch is next, so the sampler is given a `set_epoch`
that notes it. A plain list cannot be told, and a loader that makes several passes in an epoch is not exact
from there. Fabric numbers a resumed run's epochs from 0, so a sampler may repeat an order.

Threads take turns at the global generators, and one that stalls for 10 s is no longer waited for. A sampler
that draws from those as it goes gets other numbers under workers, unless the loader has a seed.

Python and launches are most of a batch's cost, so batches are made in groups where the sampler is torch's,
every step is batched and every field has one shape: up to 1/256 of a GPU's memory, or 32 MiB on the CPU.
For a GPU, `next()` packs the windows into pinned memory, queues uploads and kernels on the side stream, and
has the caller's stream wait. Workers never touch CUDA. A draw on a GPU's generator is not fixed by `seed`.
"""
