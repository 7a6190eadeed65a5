"""Cache the deterministic half of a PyTorch data pipeline, and batch the rest."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import CacheError, CacheWarning

if TYPE_CHECKING:
    from .dataset.cached_dataset import CachedDataset
    from .decorator.accelerated import accelerated
    from .introspect.marks import deterministic, stochastic
    from .loader.dataloader import DataLoader
    from .transforms.batched import batched

__version__ = "0.1.0"
__all__ = [
    "CacheError",
    "CacheWarning",
    "CachedDataset",
    "DataLoader",
    "accelerated",
    "batched",
    "deterministic",
    "stochastic",
]

# Imported on first use, so that the command line can answer without loading torch.
_MODULES = {
    "CachedDataset": ".dataset.cached_dataset",
    "DataLoader": ".loader.dataloader",
    "accelerated": ".decorator.accelerated",
    "batched": ".transforms.batched",
    "deterministic": ".introspect.marks",
    "stochastic": ".introspect.marks",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name], __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
