"""Former home of some of the detectors in `randomness.py`."""

from .randomness import EntropyTrace, TorchDraws, counted_by, may_hide_torch_draws  # noqa: F401
