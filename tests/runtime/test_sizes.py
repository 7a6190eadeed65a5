"""The sizes that `max_bytes` takes."""

import numpy as np
import pytest

from cachedata import CacheError
from cachedata.runtime.sizes import parse_bytes
from tests.support.common import cache


def test_sizes_as_people_type_them():
    sizes = {
        **dict.fromkeys(["20GB", "20 gb", "20G", " 20 gigabytes ", "2e10", 2e10, "20,000 MB"], 20 * 10**9),
        **dict.fromkeys(["1.5 GiB", "1.5Gi", "1536mib", np.int64(3 << 29)], 3 << 29),
        **dict.fromkeys(["1000", "1_000 B", "1k", "1kB", ".001MB", "1000 bytes", 1000.7], 1000),
        **{"4.35 TB": 435 * 10**10, "0": 0, "0GB": 0, None: None, float("inf"): None},
    }
    assert {size: parse_bytes(size) for size in sizes} == sizes
    for wrong in ("", "GB", "-1GB", "1,5GB", "0,500GB", "50%", "20 GBs", "1iB", -1, 0.5, True, np.nan, [1]):
        with pytest.raises(CacheError, match=r'max_bytes is .*such as "20GB"'):
            cache(range(3), max_bytes=wrong)
