"""Finds or builds a cache at a URL."""
