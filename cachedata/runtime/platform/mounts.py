"""Which machine this is, and whether a file system's locks reach the others."""

import os
import socket
from contextlib import suppress
from pathlib import Path

import psutil

_DISKS = "apfs", "btrfs", "ext2", "ext3", "ext4", "f2fs", "hfs", "overlay", "tmpfs", "xfs", "zfs"
_WITH_LOCK_SERVICE = "ceph", "cifs", "gfs2", "gpfs", "lustre", "nfs", "nfs4", "smb3"
#: With these options a lock succeeds, but no other machine learns of it.
_LOCAL_LOCKS = {"local_lock=all", "local_lock=posix", "localflock", "localflocks", "nobrl", "nolock"}


def machine_id() -> str:
    """Return a name that is equal for processes of one running kernel, in whatever container."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return socket.gethostname()


def has_shared_locks(path: Path) -> bool:
    """Return whether a lock on `path` is known to keep out every machine that mounts it alike."""
    real = Path(os.path.realpath(path))
    try:
        mounts = [
            mount for mount in psutil.disk_partitions(all=True) if real.is_relative_to(mount.mountpoint)
        ]
    except OSError:
        return False
    # Of several in one place, the last is on top.
    mount = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    if mount is None or mount.fstype not in (*_DISKS, *_WITH_LOCK_SERVICE):
        return False
    return _LOCAL_LOCKS.isdisjoint(mount.opts.split(","))
