"""The pictures of a preview, from the records that a build would store."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from PIL import Image

from ...builder.build import planning
from ...builder.options import Options
from ...builder.probing import probe, probe_these, spread
from ...introspect.naming import sample_error
from ...records.decode import Decoder
from ...records.layout import Record
from ...runtime import rng
from ...tracing.plan import Unsplittable, replay_record
from ...transforms.batch_rng import combine
from ..forecast import forecast_unsplit
from .pictures import normalizations, pictures_in


class Row(NamedTuple):
    index: int  # type: ignore[assignment]
    cached: list[Image.Image]
    draws: list[list[Image.Image]]


def preview_rows(dataset: Any, samples: int, draws: int, seed: int) -> tuple[list[Row], str | None]:
    """Return a row for each sample, and why the dataset would run uncached, if it would."""
    count, undoable = len(dataset), normalizations(dataset)
    indices = spread(count, max(samples, 2))[:samples]

    def row(index: int, cached: Any, read: Callable[[], Any]) -> Row:
        drawn = []
        for draw in range(draws):
            with rng.fork_rng(combine(seed, index, draw)):
                try:
                    drawn.append(pictures_in(read(), undoable))
                except Exception as error:
                    raise sample_error(dataset, index, None, error) from error
        return Row(index, pictures_in(cached, undoable), drawn)

    try:
        with planning(dataset) as planner:
            probe_these(planner, indices, skip=False)
            probe(planner, skip=True)
            plan = planner.plan()
    except Unsplittable as reason:
        explanation = forecast_unsplit(dataset, reason, Options(None, None, None, False, 0, False))
        return [row(i, None, partial(dataset.__getitem__, i)) for i in indices], explanation._declined
    records = planner.records
    return [row(i, _stored(records[i]), partial(replay_record, records[i], plan)) for i in indices], None


def _stored(record: Record) -> list[Any]:
    decoder = Decoder.of_record(record, lambda ref: None)
    *calls, sample = record.schema.children
    return [*(decoder.read(call.children[0]) for call in calls), decoder.read(sample)]
