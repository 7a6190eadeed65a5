"""A file for each command."""

from . import bench, build, check, explain, ls, preview, prune, run, verify

COMMANDS = run, build, explain, preview, ls, verify, prune, bench, check
