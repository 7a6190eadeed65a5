"""Fills a store in parallel, with progress, and publishes it.

A sample that draws, differs on a second read or calls its transforms in a new way becomes a probe. If the cut
then moves, the build starts over. Beyond a budget the cut cannot move, so such a sample runs as written, with
a warning. After an exception that the dataset catches, a sample is read again: an error that lies in the data
recurs and its answer is cached, while any other that lasts four tries ends the build.

On disk, shards are flushed into a `.partial` folder, which is renamed when all are there. The next build
takes up finished shards, unless one of their source files has changed. The file system needs POSIX locks.

Linux reports which files are read in the dataset's folders, but not by whom. So a log that another program
reads there counts as a source, unless the code opens all its files in Python. A touched source of up to
64 MiB is judged by its content, and a larger one by its times, so an executor needs a shared file system.

On an executor, each task runs in a forked child, which Dask's memory limit does not count. A shard for a URL
waits in memory: about 512 MiB for each thread. A crashing shard is tried three times. Under a budget the
driver first measures the samples itself. Later rebuilds, and samples beyond the budget, are computed locally.
"""
