"""Runs a live `batched` step on one field of a batch, on the loader's device."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..errors import CacheError
from ..runtime import rng
from ..transforms.batch_rng import BatchRNG
from ..transforms.batched import BadBatchedStep, Batched, Call
from ..transforms.stacking import check_length, stack, stackable_rows, unstack
from .field_batch import FieldBatch, FieldState, StepFailed


def run_batched_step(field: FieldBatch, step: Batched, device: torch.device) -> None:
    """Run the field's next step. The caller has an exclusive turn, and is inside `fork_rng`."""
    position, count, device = field.state.done, len(field.rows), step.device_for(device)
    name, is_last = field.plan.steps[position].name, position + 1 == len(field.plan.steps)
    try:
        with _seeded(BatchRNG(field.keys, field.plan.streams[position]).seeds()[0], device):
            call = _stacked(field, device)
            result = step.each(_calls(field), device) if call is None else step.whole(call, device)
    except BadBatchedStep:
        raise
    except Exception as error:
        for row, (args, kwargs) in enumerate(_calls(field)):
            try:
                step(*args, **kwargs)
            except Exception as own:
                raise StepFailed(row, name) from own
        raise CacheError(
            f"The batched step `{name}` failed on a batch of {count} on {device}, though on no single "
            f"sample: {type(error).__name__}: {error}",
            "Make it take any number of samples, and keep its own tensors on the batch's device.",
        ) from error
    with step.checking_length(count):
        if is_last and type(result) is torch.Tensor:
            check_length(result, count)
            # The step may have returned a buffer of its own.
            field.state = FieldState(position + 1, batch=result.clone(memory_format=torch.contiguous_format))
            return
        values = unstack(result, count)
    field.state = FieldState(position + 1, values)


def _calls(field: FieldBatch) -> list[Call]:
    return [(tuple(value) if field.plan.spreads else (value,), {}) for value in field.values()]


def _stacked(field: FieldBatch, device: torch.device) -> Call | None:
    """Return the step's arguments, or None if the samples differ in shape."""
    images, spec = field.output(), field.state.spec
    if images and images.shape and spec and spec.is_tensor:
        return (images.stacked(images.data).to(device),), {}
    calls = _calls(field)
    return stack(calls, device) if len(stackable_rows(calls)) == 1 else None


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    rng.seed_globals(seed)
    if device.type != "cuda":
        yield
        return
    with torch.random.fork_rng([device], device_type="cuda"), torch.cuda.device(device):
        torch.cuda.manual_seed(seed)
        yield
