"""Runs as each interpreter that a test starts comes up. Collections take a sixth of torch's import."""

import gc

gc.set_threshold(50_000, 20, 20)
