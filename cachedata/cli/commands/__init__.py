"""A file for each command."""

from . import bench, build, check, explain, ls, preview, prune, verify

COMMANDS = build, explain, preview, ls, verify, prune, bench, check
