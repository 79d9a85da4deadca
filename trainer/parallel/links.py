"""Sends and receives round a ring of ranks, under the watchdog."""

from collections import deque
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.base import activity
from trainer.base.devices import is_accelerator, record_event
from trainer.base.errors import RunError
from trainer.parallel.group import Group, connecting

_PROBE_VALUES = 1 << 20


class Transfer(NamedTuple):
    tensor: Tensor
    work: dist.Work


class Links:
    """This rank's link from the rank before it, and to the one after it. The last rank sends to the first."""

    def __init__(self, group: Group) -> None:
        """Every rank calls this. Each link is tried once, before any weights are loaded."""
        self._control = control = group.control
        self.rank, self.size, self.bytes_sent = control.rank, control.size, 0
        self._before, self._after = (self.rank - 1) % self.size, (self.rank + 1) % self.size
        self._sending, self._counts = deque[Transfer](), control.watch_transfers()
        with connecting(control):
            # NCCL runs a group's transfers in order, so two ranks that sent to each other in one could deadlock.
            self._groups = [group.pair(rank, (rank + 1) % self.size) for rank in range(self.size)]
        for sender in range(self.size):
            self._probe(sender)
        self.bytes_sent = 0

    def send(self, tensor: Tensor, *, most_pending: int) -> None:
        work = dist.isend(tensor := tensor.contiguous(), self._after, self._groups[self.rank])
        assert work
        self._sending.append(Transfer(tensor, work))
        self._counts.sent += 1
        self.bytes_sent += tensor.nbytes
        self.flush(most_pending)

    def flush(self, most_pending: int = 0) -> None:
        while len(self._sending) > most_pending:
            self._wait(self._sending.popleft())

    def start_receiving(self, shape: tuple[int, ...], dtype: torch.dtype) -> Transfer:
        tensor = torch.empty(shape, dtype=dtype, device=self._control.device)
        work = dist.irecv(tensor, self._before, self._groups[self._before])
        assert work
        return Transfer(tensor, work)

    def receive(self, transfer: Transfer) -> Tensor:
        self._wait(transfer)
        self._counts.received += 1
        return transfer.tensor

    def _wait(self, transfer: Transfer) -> None:
        """On the host, so that the heartbeats tell this rank's own work from its wait for another's."""
        self._catch_up()
        with activity.waiting():
            transfer.work.wait()
            self._catch_up()

    def _catch_up(self) -> None:
        if is_accelerator(device := self._control.device):
            record_event(device).synchronize()  # not the whole device, which has other transfers under way

    def _probe(self, sender: int) -> None:
        """One link at a time, since NCCL connects at the first transfer and blocks until the peer makes its own."""
        control, name = self._control, f"trying the link from rank {sender} to rank {(sender + 1) % self.size}"
        with activity.phase(name, uses_step_timeout=True):
            values = torch.arange(_PROBE_VALUES, dtype=torch.float32, device=control.device) + sender
            if sender == self.rank:
                self.send(values, most_pending=0)
            if sender == self._before and not self.receive(self.start_receiving(values.shape, values.dtype)).equal(
                values
            ):
                raise RunError(f"Data from rank {control.members[sender]} arrived damaged. Check the network and GPUs.")
            control.barrier()
