"""A dataset after its split: the plan, the store, and single samples from them."""

from functools import partial
from typing import Any

import numpy as np

from ..errors import CacheError, Damaged
from ..naming import sample_error
from ..split.plan import Plan, replay
from ..split.steps import Chain
from ..store.decode import Decoder
from ..store.layout import Store
from .layout import Layout, layout_of


class Pipeline:
    """With no store, the dataset could not be split, and every sample comes from the source."""

    def __init__(self, source: Any, plan: Plan, store: Store | None) -> None:
        self.source = source
        self.plan = plan
        self.store = store
        self.length = len(source)
        self._layouts: dict[int, Layout] = {}

    def layout(self, form_id: int) -> Layout:
        assert self.store is not None
        if form_id not in self._layouts:
            self._layouts[form_id] = layout_of(self.store.forms[form_id], self.plan)
        return self._layouts[form_id]

    @property
    def runs_python(self) -> bool:
        """Whether an epoch runs any of the user's code."""
        return self.store is None or any(any(cut.obstacles[cut.at :]) for cut in self.plan.values())

    @property
    def ends_in_kernels(self) -> bool:
        return self.store is not None and not any(
            cut.live and cut.obstacles[-1] for cut in self.plan.values()
        )

    def places(self, indices: Any) -> np.ndarray | None:
        """Indices as int64 from 0. None if they are not whole numbers, which only the source understands."""
        try:
            places = np.array(indices)
        except ValueError:
            return None
        if places.ndim != 1 or places.dtype.kind not in "iu":
            return None
        places = places.astype(np.int64, copy=False)
        low, high = places.min(), places.max()
        if low < -self.length or high >= self.length:
            wrong = high if high >= self.length else low
            raise IndexError(f"index {wrong} is out of range for a dataset of {self.length} samples")
        return places % self.length if low < 0 else places

    def sample(self, index: Any) -> Any:
        """The sample as the source gives it, drawing from the global generators as the source would."""
        places, chain = self.places([index]), Chain()
        rows = None if self.store is None or places is None else self.store.rows(places)
        try:
            if rows is None:
                return self.source[index]
            return replay(rows.form, partial(Decoder.of_row, rows, 0), self.plan, chain)
        except Exception as error:
            if places is None or isinstance(error, Damaged):
                raise
            raise self.error(index, chain.blame(error), error) from error

    def error(self, index: Any, step: str | None, cause: BaseException) -> CacheError:
        return sample_error(self.source, int(index), step, cause)
