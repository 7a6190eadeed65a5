"""Stores in memory and on disk, their manifests, and the roots that hold caches.

A URL has no locks. Each build has a folder of its own, which is marked first and gets its manifest last, and
no worker writes over an object. Of equal caches, the later removes itself. A build there resumes only from
the driver's local root, and counts as unfinished after an hour without a write. Passing errors are tried six
times. `verify` names damaged files there, not samples.

A cache in memory holds one descriptor, by which spawned workers share it. Once caches hold an eighth of the
limit, the smallest give theirs up, and spawned workers get copies of those.

Opening imports nothing: a namedtuple, dataclass or enum whose module is absent comes back as a substitute.
"""
