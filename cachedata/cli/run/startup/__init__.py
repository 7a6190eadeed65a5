"""The folder that `cachedata run` puts on PYTHONPATH. It holds nothing else, so as to hide no module."""
