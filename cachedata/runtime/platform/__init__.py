"""Every call that differs between operating systems. Nothing here imports torch or numpy.

`posix.py` and `windows.py` have the same functions, and `system` is the one that applies. The other files
each have a topic, and say what they do where Linux's means are missing.
"""

import sys

IS_LINUX = sys.platform == "linux"

if sys.platform == "win32":
    from . import windows as system
else:
    from . import posix as system

__all__ = ["IS_LINUX", "system"]
