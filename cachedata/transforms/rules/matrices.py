"""The matrices of warps, from a result's pixels to the source. Each is [row, column, batch]."""

from typing import Any

import numpy as np

#: Of the unit square, clockwise from the top left: [4, (x, y), 1].
CORNERS = np.array(((0, 0), (1, 0), (1, 1), (0, 1)))[:, :, None]


def affine(
    centre: np.ndarray, angle: Any, shift: Any = (0, 0), scale: Any = 1, shear: Any = (0, 0)
) -> np.ndarray:
    """Undo a shear, a scaling and a clockwise turn about `centre`, and then a shift. Pairs are (x, y)."""
    turn, across, down = np.radians(angle), np.radians(shear[0]), np.radians(shear[1])
    # The forward matrix's first column, and its second. Its determinant is one.
    xx, yx = np.cos(turn - down) / np.cos(down), np.sin(turn - down) / np.cos(down)
    xy, yy = -xx * np.tan(across) - np.sin(turn), np.cos(turn) - yx * np.tan(across)
    matrix = np.zeros((3, 3, centre.shape[1]))
    matrix[0, 0], matrix[0, 1], matrix[1, 0], matrix[1, 1] = yy / scale, -xy / scale, -yx / scale, xx / scale
    matrix[:2, 2] = centre - matrix[:2, 0] * (centre[0] + shift[0]) - matrix[:2, 1] * (centre[1] + shift[1])
    matrix[2, 2] = 1
    return matrix


def perspective(sides: np.ndarray, corners: np.ndarray) -> np.ndarray:
    """Map `corners`, [4, (x, y), batch] and clockwise from the top left, to the image's own."""
    targets = CORNERS * (sides - 1)
    equations = np.zeros((sides.shape[1], 4, 2, 8))
    for axis in (0, 1):
        equations[:, :, axis, 3 * axis : 3 * axis + 2] = corners.transpose(2, 0, 1)
        equations[:, :, axis, 3 * axis + 2] = 1
        equations[:, :, axis, 6:] = -(corners * targets[:, axis, None]).transpose(2, 0, 1)
    system, wanted = equations.reshape(-1, 8, 8), targets.transpose(2, 0, 1).reshape(-1, 8, 1)
    # Three corners in a line, as in a tiny image, leave no solution. Such a sample stays as it is.
    flat = np.linalg.det(system) == 0
    system[flat], wanted[flat] = np.eye(8), np.eye(3).reshape(9, 1)[:8]
    terms = np.linalg.solve(system, wanted)[:, :, 0].T.astype(np.float32)
    return np.vstack((terms, np.ones(len(flat)))).reshape(3, 3, -1)


def shifted(matrix: np.ndarray, offset: Any) -> np.ndarray:
    """Return the matrix that first adds `offset` to a pixel."""
    result = matrix.copy()
    result[:, 2] = matrix[:, 2] + matrix[:, 0] * offset[0] + matrix[:, 1] * offset[1]
    return result


def expanded(matrix: np.ndarray, sides: np.ndarray, centred: bool) -> np.ndarray:
    """Return the (width, height) that holds a turned image. A tensor's matrix is `centred`, in float32."""
    corners = CORNERS * sides - (sides / 2 if centred else 0)
    x, y = corners.astype(np.float32 if centred else np.float64).transpose(1, 0, 2)[:, :, None]
    terms = matrix[:2].astype(x.dtype)
    points = terms[:, 0] * x + terms[:, 1] * y + terms[:, 2]
    if centred:  # Torchvision cuts off what is below this, so that a quarter turn gains no row.
        points = np.trunc((points + (sides / 2).astype(np.float32)) * np.float32(1e4)) * np.float32(1e-4)
    return (np.ceil(points.max(axis=0)) - np.floor(points.min(axis=0))).astype(np.int64)
