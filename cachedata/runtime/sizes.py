"""Sizes in bytes: their limit, and the ways in which people write `max_bytes`."""

import math
import re
from decimal import Decimal
from numbers import Real
from typing import Any

from ..errors import CacheError

#: The limit for every count, size and offset in a cache.
LARGEST = 1 << 48
_SIZE = re.compile(
    r"(?P<number>(?:[1-9]\d{0,2}(?:,\d{3})+|\d+(?:_\d+)*)(?:\.\d*)?|\.\d+)(?P<exponent>e\+?\d\d?)?"
    r"\s*(?:(?P<prefix>[kmgtp])(?P<binary>i)?|(?P<word>kilo|mega|giga|tera|peta)(?=byte))?(?:b|bytes?)?"
)


def parse_bytes(size: Any, name: str = "max_bytes") -> int | None:
    """Return a size in bytes, or None for no limit. "GB" and "g" count in 1000s, "GiB" and "gi" in 1024s."""
    number: Any = None
    if isinstance(size, str) and (parts := _SIZE.fullmatch(size.strip().lower())):
        power = " kmgtp".index((parts["prefix"] or parts["word"] or " ")[0])
        number = Decimal(parts["number"].replace(",", "") + (parts["exponent"] or ""))
        number *= (1024 if parts["binary"] else 1000) ** power
    elif isinstance(size, Real) and not isinstance(size, bool):
        number = size
    if size is None or number == math.inf:
        return None
    # A fraction such as 0.5 is refused, since it was probably meant as a share of the dataset.
    if number is None or not (number == 0 or number >= 1):
        raise CacheError(
            f'{name} is {size!r}. Pass a number of bytes, or a size such as "20GB" or "1.5 GiB".'
        )
    return int(number)


def format_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.1f} TB"
