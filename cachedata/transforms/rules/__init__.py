"""The rules for torchvision's transforms, a file for each family. Importing one registers its rules."""

from . import boxes, colours, conversions, crops, patches, policies, resizes, stencils, warps  # noqa: F401
