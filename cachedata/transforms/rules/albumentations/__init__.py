"""The rules for albumentations' transforms, which its adapter imports."""

from . import colours, crops, warps  # noqa: F401
