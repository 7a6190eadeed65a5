"""What the modules that prepare a kernel and the one that compiles it know of each other."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch


class Program(NamedTuple):
    """One compilation of a kernel. `name` is that of the function, and of its file."""

    name: str
    threads: int
    macros: tuple[tuple[str, int], ...]
    #: Whether the compiler may fuse a product and a sum into one rounding.
    contracts: bool


#: Starts a kernel with so many blocks. Its `Arguments` are the tensors' addresses, and then the numbers.
Launcher = Callable[[int, Sequence[torch.Tensor], Sequence[int]], None]

#: The kernels count within an image in 32 bits, with room to step past its end.
MOST_ELEMENTS = 2**31 - 2**16
