"""Small CT-like files, and a comparison that looks into MONAI's and TorchIO's objects."""

import numpy as np
import pytest
import torch

from tests.support import common


def write_volumes(root, count=2):
    """Return each case's files. They differ in size, are not in RAS order, and have three classes."""
    nibabel, cases = pytest.importorskip("nibabel"), []
    for index in range(count):
        image = np.random.default_rng(index).integers(-300, 400, (30 + index, 28, 20)).astype(np.int16)
        label = np.zeros(image.shape, np.uint8)
        label[4 + index : 12, 6:15, 3:9], label[20:24, 18:22, 10:14] = 1, 2
        cases.append({name: str(root / f"{name}{index}.nii") for name in ("image", "label")})
        for name, array in (("image", image), ("label", label)):
            nibabel.save(nibabel.Nifti1Image(array, np.diag([-1.2, 1.1, 1.5, 1])), cases[-1][name])
    return cases


def assert_whole(actual, expected, addresses=True):
    """Equal in types, values and attributes. Without `addresses`, applied operations may differ in `id`."""
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert [(type(key), key) for key in actual] == [(type(key), key) for key in expected]
        for key, item in expected.items():
            if addresses or key != "id":
                assert_whole(dict.get(actual, key), item, addresses)
    elif isinstance(expected, list | tuple):
        for one, other in zip(actual, expected, strict=True):
            assert_whole(one, other, addresses)
    elif isinstance(expected, torch.Tensor):
        common.assert_same(actual.as_subclass(torch.Tensor), expected.as_subclass(torch.Tensor))
    else:
        common.assert_same(actual, expected)
    if isinstance(expected, dict | torch.Tensor) and type(expected) is not dict:
        assert_whole(vars(actual), vars(expected), addresses)
