"""Says what a cache depends on: code, state and source files."""
