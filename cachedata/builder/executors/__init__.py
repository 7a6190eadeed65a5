"""Has the workers of a `concurrent.futures.Executor` write a build's shards."""
