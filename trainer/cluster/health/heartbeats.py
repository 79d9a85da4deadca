"""Heartbeats in the store. Rank 0 reads them all and the other ranks read only rank 0's, so traffic grows linearly."""

from torch.distributed import Store

from trainer.cluster.health.failure_detection import Heartbeat, ReceivedHeartbeat
from trainer.cluster.health.incident import Verdict

_NO_VERDICT = "none"


def beat_interval(ranks: int, heartbeat_timeout: float) -> float:
    return min(max(0.5, ranks / 512), heartbeat_timeout / 10)


class HeartbeatStore:
    def __init__(self, store: Store, rank: int, ranks: int) -> None:
        self._store, self._rank = store, rank
        self._watched = list(range(1, ranks)) if rank == 0 else [0]
        self._keys = ["verdict", *(f"heartbeat/{other}" for other in self._watched)]
        self.latest = {other: ReceivedHeartbeat(Heartbeat(), 0.0) for other in sorted((rank, *self._watched))}
        # Create the keys now, because reading a key blocks until it exists.
        store.compare_set("verdict", "", _NO_VERDICT)
        for key in self._keys[1:]:
            store.compare_set(key, "", Heartbeat().model_dump_json())

    def exchange(self, own: Heartbeat, now: float) -> Verdict | None:
        """Post this rank's heartbeat and read the watched ones, in two requests. Returns the job's verdict, if any."""
        self.latest[self._rank] = ReceivedHeartbeat(own, now)
        self._store.set(f"heartbeat/{self._rank}", own.model_dump_json())
        verdict, *beats = self._store.multi_get(self._keys)
        for rank, beat in zip(self._watched, map(Heartbeat.model_validate_json, beats), strict=True):
            if beat.number != self.latest[rank].beat.number:
                self.latest[rank] = ReceivedHeartbeat(beat, now)
        return None if verdict.decode() == _NO_VERDICT else Verdict.model_validate_json(verdict)

    def propose(self, verdict: Verdict) -> Verdict:
        """Propose a verdict, and return the job's: the first that any rank proposed."""
        return Verdict.model_validate_json(self._store.compare_set("verdict", _NO_VERDICT, verdict.model_dump_json()))
