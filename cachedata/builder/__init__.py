"""Fills a store in parallel, with progress, and publishes it."""
