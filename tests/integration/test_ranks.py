"""Two real ranks, from one launch of torchrun. They are killed at the end."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch

from tests.support.common import assert_same
from tests.support.frameworks import assert_fresh, images_of

pytestmark = pytest.mark.slow

SUPPORT = Path(__file__).parents[1] / "support"
DOCKER = ["unshare", "-Urm", "sh", "-c", 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"', "-"]


def small_shared_memory():
    """Return what to put before a command to give it Docker's /dev/shm, where the system allows that."""
    with suppress(OSError):
        if subprocess.run([*DOCKER, "true"], capture_output=True).returncode == 0:
            return DOCKER
    return []


def sockets():
    return {
        line.split()[-1] for line in Path("/proc/net/unix").read_text().splitlines() if "@cachedata-" in line
    }


def launch(scratch, images):
    (scratch / "tmp").mkdir()
    options = [
        "--nproc-per-node=2",
        "--local-addr=127.0.0.1",
        f"--log-dir={scratch}/logs",
        "--rdzv-backend=c10d",
    ]
    options += [f"--rdzv-endpoint={scratch}/rendezvous", "--rdzv-conf=store_type=file"]
    environment = {
        "GLOO_SOCKET_IFNAME": "lo",
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "TMPDIR": str(scratch / "tmp"),
    }
    command = [sys.executable, "-m", "torch.distributed.run", *options, SUPPORT / "ranks.py", scratch, images]
    with open(scratch / "output.log", "w") as log:
        return psutil.Popen(
            [*small_shared_memory(), *command],
            env=os.environ | environment,
            cwd=scratch,
            stdout=log,
            stderr=log,
        )


@pytest.fixture(scope="module")
def run(tmp_path_factory, folder):
    """Return the findings of both ranks, by job."""
    scratch = tmp_path_factory.mktemp("ranks")
    files, torchrun, deadline = (
        [scratch / "0.pt", scratch / "1.pt"],
        launch(scratch, folder),
        time.time() + 500,
    )
    try:
        while not all(file.exists() for file in files):
            assert torchrun.poll() is None and time.time() < deadline, (scratch / "output.log").read_text()
            time.sleep(0.1)
        ranks = [torch.load(file, weights_only=False) for file in files]
        names = {c.laddr for rank in ranks for c in psutil.Process(rank["pid"]).net_connections("unix")}
        held = {name for name in names if "cachedata-" in name}
        shared_memory = os.listdir(f"/proc/{torchrun.pid}/root/dev/shm") if small_shared_memory() else []
    finally:
        with suppress(psutil.Error):
            for process in torchrun.children(recursive=True):
                process.send_signal(signal.SIGKILL)
        torchrun.wait()
    files = [path.name for path in (scratch / "tmp").rglob("*") if path.is_file()]
    left = held & sockets(), shared_memory, files
    return {"folder": scratch, "held": held, "left": left} | {
        job: [r[job] for r in ranks] for job in ranks[0]
    }


def reads(run, name):
    return len((run["folder"] / name).read_text().split())


def joined(ranks):
    return [one + other for one, other in zip(*ranks, strict=True)]


@pytest.mark.linux
def test_ranks(run):
    """One test, because every process of pytest-xdist that got one would launch ranks of its own."""
    for job, log in (("memory", "memory.log"), ("disk", "disk.log"), ("first_rank_first", "first.log")):
        one, other = run[job]
        assert one == other and one[1] == list(range(400)), job
        assert 800 <= reads(run, log) < 1200, job  # One build reads each sample twice.
    assert run["only_one_wraps"][1][1] == list(range(400))
    for rank, (shorter, by_rank) in enumerate(run["other_datasets"]):
        assert shorter[1] == list(range(5 + rank))
        assert by_rank[1] == [1000 * rank + n for n in range(5)]

    for job in ("distributed_sampler", "accelerate", "hugging_face", "torchdata"):
        assert_fresh(joined(run[job]))
    assert len(set(images_of(joined(run["same_indices"])))) == 12
    for job in ("trainer", "trainer_hook", "fabric", "ignite"):
        epochs, samples = zip(*run[job], strict=True)
        assert_fresh(joined(epochs))
        assert (epochs[1][0][0][0].dtype, samples) == (torch.float64, ([6, 6], [6, 6])), job
    for whole, within, at_end in run["trainer_resumed"]:
        assert_same([within, at_end], [[whole[1][1:]], whole[1:]])
    for rest, resumed in run["fabric_resumed"]:
        assert len(rest) == 2
        assert_same(resumed, rest)
    assert run["example"] == [[12] * 3] * 2

    total, (nbytes,) = run["large_batches"][0]
    assert nbytes > 64 << 20 and (total == 64 << 20 or not small_shared_memory())
    assert run["listening"] == [{"127.0.0.1"}] * 2
    assert run["held"] and run["left"] == (set(), [], [])
