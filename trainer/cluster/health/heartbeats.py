"""One rank's heartbeats in the store. Rank 0 reads them all and the others read rank 0's, so traffic grows linearly."""

from torch.distributed import Store

from trainer.cluster.health.failure_detection import Heard, Heartbeat
from trainer.cluster.health.incident import Verdict

_NO_VERDICT = "none"


def beat_interval(ranks: int, heartbeat_timeout: float) -> float:
    return min(max(0.5, ranks / 512), heartbeat_timeout / 10)


class HeartbeatStore:
    def __init__(self, store: Store, rank: int, ranks: int) -> None:
        self._store, self._rank = store, rank
        self._watched = list(range(1, ranks)) if rank == 0 else [0]
        self._keys = ["verdict", *(f"heartbeat/{other}" for other in self._watched)]
        self.heard = {other: Heard(Heartbeat(), 0.0) for other in sorted((rank, *self._watched))}
        # Reading a key waits until it exists.
        store.compare_set("verdict", "", _NO_VERDICT)
        for key in self._keys[1:]:
            store.compare_set(key, "", Heartbeat().model_dump_json())

    def exchange(self, own: Heartbeat, now: float) -> Verdict | None:
        """Two requests. Returns the job's verdict, once there is one."""
        self.heard[self._rank] = Heard(own, now)
        self._store.set(f"heartbeat/{self._rank}", own.model_dump_json())
        verdict, *beats = self._store.multi_get(self._keys)
        for rank, beat in zip(self._watched, map(Heartbeat.model_validate_json, beats), strict=True):
            if beat.number != self.heard[rank].beat.number:
                self.heard[rank] = Heard(beat, now)
        return None if verdict.decode() == _NO_VERDICT else Verdict.model_validate_json(verdict)

    def propose(self, verdict: Verdict) -> Verdict:
        """The first one proposed is the job's."""
        return Verdict.model_validate_json(self._store.compare_set("verdict", _NO_VERDICT, verdict.model_dump_json()))
