"""Makes a sample's record: runs the dataset with stand-ins that stop at the cut."""

from typing import Any, NoReturn

from ..store.encode import ChangedSince, Encoder, Unstorable
from ..store.layout import Form, Record
from .detect import Watch
from .placeholder import Placeholder, Placeholders, ResultUsed
from .plan import Hole, Plan
from .sites import Sites
from .steps import Arguments, Chain, Step
from .values import Undo


class CutFails(Exception):
    """The plan does not fit this sample. `site` is set if the dataset needs that transform's result."""

    def __init__(self, cause: str, site: int | None = None) -> None:
        super().__init__(cause)
        self.site = site


class Capture(Chain):
    """With `careful`, in-place edits by the cached steps are undone. A forked worker has no need of that."""

    def __init__(self, sites: Sites, plan: Plan, watch: Watch, careful: bool) -> None:
        super().__init__()
        self._plan = plan
        self._watch = watch
        self._undo = Undo() if careful else None
        self._dataset = sites.copy(self._stand_in)
        self._frozen = {id(cut.steps[place]) for cut in plan.values() for place in cut.frozen}
        self._placeholders = Placeholders()
        self._complete: set[Form] = set()

    def record(self, index: int) -> Record:
        """Raises CutFails, Unstorable, or what the dataset raised."""
        self._index = index
        self._calls: list[Form] = []
        self._problem: Exception | None = None
        self._placeholders.clear()
        self._encoder = Encoder(self._placeholders.holes)
        try:
            sample = self._add(self._dataset[index], "the sample")
        except (Exception, ResultUsed):
            if not self._problem and not self._placeholders.used:
                raise
        finally:
            if self._undo:
                self._undo.restore()
        # Asked even after a clean return, since a bare `except:` swallows anything.
        if self._problem:
            raise self._problem
        if used := self._placeholders.used:
            raise self.uses_result(used[0], f" ({used[1]})")
        return self._checked(self._encoder.finish([*self._calls, sample]))

    @property
    def deferred(self) -> int:
        """How many calls the latest sample deferred."""
        return len(self._calls)

    def uses_result(self, call: int, where: str = "") -> CutFails:
        site = self._calls[call].meta
        return CutFails(f"it goes on to use the result of `{self._plan[site].name}`{where}", site)

    def call(self, step: Step, arguments: Arguments) -> Any:
        if id(step) not in self._frozen:
            return super().call(step, arguments)
        with self._watch.borrowed(self._index):
            return super().call(step, arguments)

    def _stand_in(self, site: int, arguments: Arguments) -> Any:
        cut = self._plan.get(site)
        if cut is None or (arguments.joint and not cut.joint):
            self._stop(CutFails("it calls a transform in a way that other samples do not"))
        if cut.at:
            for value in (*arguments.args, *arguments.kwargs.values()):
                if type(value) is Placeholder:
                    self._placeholders.refuse(self._placeholders.holes[id(value)].call)
            if self._undo:
                self._undo.keep(arguments)
        if not cut.live:
            return self.run(cut.cached, arguments)
        value = tuple(arguments) if cut.joint else self.run(cut.cached, arguments)
        self._calls.append(Form("call", site, (self._add(value, f"the input of {cut.live[0].name}"),)))
        return self._placeholders.make(Hole(len(self._calls) - 1), cut.length)

    def _add(self, value: Any, role: str) -> Form:
        try:
            return self._encoder.add(value)
        except Unstorable as error:
            error.field = f"{error.field} of {role}" if error.field else role
            self._stop(error)
        except ChangedSince as error:
            self._stop(CutFails(f"it changes a {error} after passing it to a transform, and uses it again"))

    def _stop(self, problem: Exception) -> NoReturn:
        self._problem = self._problem or problem
        raise ResultUsed

    def _checked(self, record: Record) -> Record:
        """A result that lands nowhere was probably tested, or dropped by the dataset's `except`."""
        if record.form not in self._complete:
            landed = {node.meta.call for node in record.form.walk() if node.tag == "hole"}
            for call in set(range(len(self._calls))) - landed:
                raise self.uses_result(call)
            self._complete.add(record.form)
        return record
