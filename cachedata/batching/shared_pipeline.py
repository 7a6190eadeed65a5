"""A pipeline on another's store: some of its samples, with one more transform."""

from functools import cached_property
from typing import Any

import numpy as np
from torch.utils.data import Subset

from ..recording.context import Recording
from ..records.layout import Schema, Store
from ..storage.rewrite import with_call
from ..tracing.plan import Cut, Plan
from ..tracing.transformed_dataset import TransformedDataset, on_first_element
from ..transforms.steps import Arguments, Chain
from .pipeline import Pipeline

_PICTURES = "pil", "tensor", "typed", "array"


class SharedPipeline(Pipeline):
    """`places` are its samples' indices in `inner`. All the steps of the added transform's `cut` are live.

    On the recorded route there is no cut, and it has a `recorder` of its own on the results of `inner`'s.
    """

    def __init__(self, inner: Pipeline, places: np.ndarray, transform: Any, cut: Cut | None) -> None:
        source: Any = Subset(inner.source, places.tolist())
        self.inner, self.places, self.cut, self._site = inner, places, cut, max(inner.plan, default=-1) + 1
        plan = inner.plan if cut is None else Plan({**inner.plan, self._site: cut})
        super().__init__(
            source if transform is None else TransformedDataset(source, transform), plan, inner.store
        )

    @cached_property
    def may_retry(self) -> bool:
        return self.inner.may_retry

    def normalize_indices(self, indices: Any) -> np.ndarray | None:
        """Return indices in the store."""
        own = super().normalize_indices(indices)
        return None if own is None else self.inner.normalize_indices(self.places[own])

    def read_as(self, stored: Schema) -> Schema | None:
        schema = self.inner.read_as(stored)
        if schema is None or self.cut is None:
            return schema
        return with_call(self._site, schema) if self._shows_input(schema, schema.children[-1]) else None

    def _shows_input(self, record: Schema, sample: Schema) -> bool:
        """Return whether the schema tells if the transform gets the sample whole, or its first element."""
        if sample.tag != "hole":
            return sample.tag in (*_PICTURES, "mapping") or (
                sample.tag == "sequence" and bool(sample.children)
            )
        call = record.children[sample.meta.call]
        cut, given = self.plan[call.meta], call.children[0]
        makes_picture = not (sample.meta.path or cut.joint or any(cut.fallback_reasons[cut.at :]))
        return makes_picture and given.tag in (*_PICTURES, "hole") and self._shows_input(record, given)

    def _sample(
        self, index: Any, store: Store | None, recording: Recording | None = None
    ) -> tuple[Any, bool]:
        if self.is_recorded:
            return super()._sample(index, store, recording)
        if (own := super().normalize_indices([index])) is None:
            return self.source[index], False
        cut = self.cut
        sample, refused = self.inner._sample(int(self.places[own[0]]), store, None if cut else recording)
        if cut is None:
            return sample, refused
        chain = Chain()
        try:
            return on_first_element(lambda x: chain.run(cut.steps, Arguments((x,), {})), sample), refused
        except Exception as error:
            raise self.error(index, chain.blame(error), error) from error
