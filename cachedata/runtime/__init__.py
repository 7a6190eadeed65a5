"""Processes, generators, logging and the operating system. Imports nothing else of the package."""
