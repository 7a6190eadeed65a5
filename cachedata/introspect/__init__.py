"""Reads users' objects and code, and detects randomness."""
