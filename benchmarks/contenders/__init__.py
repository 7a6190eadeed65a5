"""The contenders of peers.py.

Each module has `settings(data)`, which yields the ways to run one workload that are worth trying, or raises
`Unsupported`. Its `DIFFERS` says, by workload, where it does not compute what torchvision does.
"""

from typing import NamedTuple


class Contender(NamedTuple):
    title: str
    module: str
    #: For a peer library: its distribution's import name, and how to get it.
    package: str = ""
    install: str = ""
    arguments: tuple = ()


CONTENDERS = {
    "stock": Contender("PyTorch's DataLoader", "stock"),
    "monai": Contender("MONAI", "monai", "monai", "pip install monai"),
    "kornia": Contender("Kornia", "kornia", "kornia", "pip install kornia"),
    "dali": Contender("DALI", "dali", "nvidia.dali", "pip install nvidia-dali-cuda130"),
    "ffcv": Contender(
        "FFCV",
        "ffcv",
        "ffcv",
        "apt-get install libopencv-dev libturbojpeg0-dev pkg-config && "
        "pip install wheel && pip install --no-build-isolation ffcv",
    ),
    "turboloader": Contender("TurboLoader", "turboloader_raw", "turboloader", "pip install turboloader"),
    "hand": Contender("Torch ops by hand", "by_hand"),
    "memory": Contender("cachedata, memory", "ours", arguments=("memory",)),
    "lmdb": Contender("cachedata, lmdb", "ours", arguments=("lmdb",)),
    "zarr": Contender("cachedata, zarr", "ours", arguments=("zarr",)),
    "limit": Contender("Only reading and writing", "limit"),
}
