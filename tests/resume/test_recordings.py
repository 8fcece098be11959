"""The table of a job's forward sweeps stays small, however many gradients a process takes."""

import threading
from types import SimpleNamespace

from diskvjp._store import Recordings


def journal(number):
    run = SimpleNamespace(number=number, signature="loop")
    return SimpleNamespace(sweep=f"sweep {number}", records=SimpleNamespace(run=run))


def test_old_tickets_are_forgotten_unless_their_records_wait():
    recordings = Recordings(threading.Lock())
    recordings.offer(journal(0))
    for number in range(1, 5000):
        recordings.offer(journal(number))
        assert recordings.take(recordings.sweep_of(number, "loop"), "loop")
        assert recordings.spend(number) and not recordings.spend(number)
    known = [number for number in range(5000) if recordings.sweep_of(number, "loop")]
    assert (known[0], known[-1]) == (0, 4999)
    assert len(recordings._spent) <= len(known) < 200
