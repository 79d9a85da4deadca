"""The link probe's child process. NCCL reads its settings once per process, so each trial needs a new one.

It prints the name of each stage as it begins, and at the end the bandwidth. It imports little, to start quickly.
"""

import os
import sys
import threading
import time

import torch
import torch.distributed as dist

from trainer.base.devices import collective_backend, is_accelerator

_ROUNDS = 3


def probe(prefix: str, rank: int, ranks: int, device: torch.device) -> float:
    def require(found: torch.Tensor, expected: torch.Tensor | int) -> None:
        if not bool((found == expected).all()):
            sys.exit("the result is wrong")

    values = 1 << (24 if is_accelerator(device) else 20)
    _print_stage("connecting")
    store = dist.PrefixStore(prefix, dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])))
    with torch.accelerator.device_index(device.index):
        backend, bound = collective_backend(device), device if is_accelerator(device) else None
        dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, device_id=bound)
        _store_barrier(store, "connected", ranks)

        _print_stage("all-reduce")
        data = torch.full((values,), rank + 1.0, device=device)
        dist.all_reduce(data)
        require(data, ranks * (ranks + 1) // 2)
        data.zero_()
        began = time.perf_counter()
        for _ in range(_ROUNDS):
            dist.all_reduce(data)
        require(data, 0)
        seconds = (time.perf_counter() - began) / _ROUNDS

        _print_stage("all-gather")
        pieces = [torch.empty(values // ranks, device=device) for _ in range(ranks)]
        dist.all_gather(pieces, torch.full_like(pieces[0], rank))
        require(torch.stack(pieces), torch.arange(ranks, device=device)[:, None])

        _print_stage("send and receive")
        before, after = (rank - 1) % ranks, (rank + 1) % ranks
        exchange = [dist.P2POp(dist.isend, torch.full_like(data, rank), after), dist.P2POp(dist.irecv, data, before)]
        for request in dist.batch_isend_irecv(exchange):
            request.wait()
        require(data, before)
        _store_barrier(store, "done", ranks)
    return data.nbytes / seconds * 2 * (ranks - 1) / ranks  # bus bandwidth, as nccl-tests defines it


def _store_barrier(store: dist.Store, name: str, ranks: int) -> None:
    if store.add(f"{name}/count", 1) == ranks:
        store.set(name, "")
    store.wait([name])


def _print_stage(stage: object) -> None:
    print(f"\nprobe: {stage}", flush=True)


def _exit_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    _print_stage("ready")
    os.read(0, 1)  # all begin together, however long their imports took
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    _print_stage(f"passed {probe(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), torch.device(sys.argv[4]))}")
    os._exit(0)
