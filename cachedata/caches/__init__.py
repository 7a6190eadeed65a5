"""Caches on disk as a whole: finding, locking, opening, verifying and removing them."""
