"""The cost of heartbeats to a rank, and to the store with 1,024 ranks: `python -m tools.heartbeat_benchmark`."""

import multiprocessing
import os
import resource
import statistics
import tempfile
import time
from datetime import timedelta
from multiprocessing.queues import Queue

import psutil
from torch.distributed import TCPStore

from tests.processes import free_port
from trainer import Config
from trainer.cluster.control_plane import join_job
from trainer.cluster.failure_detection import FailureDetector, Heartbeat, HeartbeatStore, beat_interval
from trainer.cluster.rendezvous import Member
from trainer.config.schema import DistributedConfig

RANKS = 1024
SECONDS = 20
_SPAWN = multiprocessing.get_context("spawn")


def cost_to_a_rank() -> None:
    """Measure the CPU time of two real, idle ranks. It is an upper bound on what a step loses."""
    port = free_port()
    shares = _SPAWN.Queue()
    ranks = [_SPAWN.Process(target=_idle_rank, args=(rank, port, shares)) for rank in range(2)]
    for process in ranks:
        process.start()
    largest_share = max(shares.get(timeout=120) for _ in ranks)
    print(f"two ranks, with their guardians and the store: {largest_share:.2%} of a core")


def cost_to_the_store() -> None:
    """Each simulated rank has a connection of its own, and makes the requests of a real one at the real interval."""
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard_limit, 8 * RANKS), hard_limit))
    port = free_port()
    limits = DistributedConfig()
    reports = _SPAWN.Queue()
    server = _SPAWN.Process(target=_serve, args=(port,), daemon=True)
    others = _SPAWN.Process(target=_simulate_others, args=(port, reports), daemon=True)
    server.start()
    others.start()
    reports.get(timeout=300)

    heartbeats = HeartbeatStore(_client(port), 0, RANKS)
    interval = beat_interval(RANKS, limits.heartbeat_timeout)
    members = [Member(rank=r, local_rank=0, host="", address=None, device="", pid=0, started=0) for r in range(RANKS)]
    rounds: list[float] = []
    detector = FailureDetector(members, limits, heartbeats.latest)
    server_process = psutil.Process(server.pid)
    began = time.monotonic()
    cpu_before = _cpu_seconds([server_process])
    while (now := time.monotonic() - began) < SECONDS:
        heartbeats.exchange(Heartbeat(number=len(rounds) + 1), now)
        assert not (detector.silence(now) or detector.stall())
        rounds.append(time.monotonic() - began - now)
        time.sleep(interval)
    busy = (_cpu_seconds([server_process]) - cpu_before) / (time.monotonic() - began)
    median = statistics.median(rounds)
    print(f"{RANKS:,} ranks, a beat every {interval:g} s: the store takes {busy:.1%} of a core")
    print(f"  rank 0 reads and checks all in {median * 1e3:.1f} ms, {median / interval:.2%} of its time")
    print(f"  another rank's beat takes {reports.get(timeout=60) * 1e3:.2f} ms")


def _idle_rank(rank: int, port: int, shares: "Queue[float]") -> None:
    os.environ |= {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    os.environ["RANK"] = os.environ["LOCAL_RANK"] = str(rank)
    config = Config.model_validate({"output_dir": tempfile.gettempdir(), "model": {"path": "unused"}})
    with join_job(config):
        time.sleep(1)
        processes = [psutil.Process(), *psutil.Process().children()]
        before = _cpu_seconds(processes)
        time.sleep(SECONDS)
        shares.put((_cpu_seconds(processes) - before) / SECONDS)


def _cpu_seconds(processes: list[psutil.Process]) -> float:
    return sum(process.cpu_times().user + process.cpu_times().system for process in processes)


def _serve(port: int) -> None:
    _store = TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False)
    time.sleep(1000)


def _client(port: int) -> TCPStore:
    return TCPStore("127.0.0.1", port, timeout=timedelta(seconds=60))


def _simulate_others(port: int, reports: "Queue[float]") -> None:
    stores = [HeartbeatStore(_client(port), rank, RANKS) for rank in range(1, RANKS)]
    interval = beat_interval(RANKS, DistributedConfig().heartbeat_timeout)
    seconds = []
    reports.put(0)  # all are connected
    began = time.monotonic()
    for number in range(int((SECONDS + 2 * interval) / interval * len(stores))):
        time.sleep(max(began + number * interval / len(stores) - time.monotonic(), 0))
        asked = time.monotonic()
        stores[number % len(stores)].exchange(Heartbeat(number=number + 1, phase="training", step=1), asked)
        seconds.append(time.monotonic() - asked)
    reports.put(statistics.median(seconds))


if __name__ == "__main__":
    cost_to_a_rank()
    cost_to_the_store()
