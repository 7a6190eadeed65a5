"""Every call that differs between operating systems. Nothing here imports torch or numpy."""
