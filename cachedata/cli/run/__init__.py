"""What `cachedata run` puts into the interpreter of a script."""
