"""The tests that every backend must pass. They run under pytest.

```python
class TestTape(diskvjp.testing.BackendTests):
    @pytest.fixture
    def uri(self, tmp_path):
        return f"tape://{tmp_path}"
```
"""

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pytest

from ._backends import Backend, Bytes, open_backend

__all__ = ["BackendTests"]

_MAX_RECORD_BYTES = 300_000


def _record(size_bytes: int, seed: int = 0) -> Bytes:
    data = np.random.default_rng(seed).integers(256, size=size_bytes, dtype=np.uint8)
    data.flags.writeable = False
    return data


def _check(backend: Backend, run: str, index: int, expected: Bytes) -> None:
    found = backend.read(run, index, np.full(expected.size, 0xA5, np.uint8))
    np.testing.assert_array_equal(found, expected, strict=True)


def _check_missing(backend: Backend, run: str, index: int, size_bytes: int) -> None:
    with pytest.raises(OSError):
        backend.read(run, index, np.empty(size_bytes, np.uint8))


class BackendTests:
    """Subclass this, and give it a `uri` fixture that names an empty place.

    The `raw_` methods reach the place without going through the backend, so that a fault in `write`
    cannot hide behind its twin in `read`. Tests that need one that is not overridden are skipped.
    """

    @pytest.fixture
    def storage_options(self) -> dict[str, Any]:
        """What the backend is opened with."""
        return {}

    def raw_list(self) -> list[str]:
        """Name everything that lies at the place."""
        pytest.skip("raw_list is not overridden")

    def raw_read(self, backend: Backend, run: str, index: int) -> bytes:
        """Return a record's bytes, perhaps followed by padding."""
        pytest.skip("raw_read is not overridden")

    def raw_remove(self, backend: Backend, run: str, index: int) -> None:
        """Lose a record, or a part of it."""
        pytest.skip("raw_remove is not overridden")

    def raw_truncate(self, backend: Backend, run: str, index: int) -> None:
        """Cut a record, or a part of it, to about half its length."""
        pytest.skip("raw_truncate is not overridden")

    @pytest.fixture
    def backend(self, uri: str, storage_options: dict[str, Any]) -> Iterator[Backend]:
        """An open backend in which the run 'a' has started."""
        with contextlib.closing(open_backend(uri, storage_options)) as backend:
            backend.start_run("a", _MAX_RECORD_BYTES)
            yield backend

    def test_describes_itself(self, backend: Backend) -> None:
        free_bytes = backend.free_bytes()
        assert free_bytes is None or free_bytes >= 0
        assert backend.location
        assert backend.concurrency >= 1
        assert backend.bytes_per_second > 0
        assert backend.latency_seconds >= 0

    def test_records_of_any_size_come_back_and_can_be_read_again(self, backend: Backend) -> None:
        sizes = [0, 1, 4095, 4096, 4097, _MAX_RECORD_BYTES - 1, _MAX_RECORD_BYTES]
        for index, size in enumerate(sizes):
            backend.write("a", index, _record(size, index))
        for index, size in 2 * list(enumerate(sizes))[::-1]:
            _check(backend, "a", index, _record(size, index))

    def test_a_run_of_empty_records(self, backend: Backend) -> None:
        backend.start_run("empty", 0)
        backend.write("empty", 0, _record(0))
        _check(backend, "empty", 0, _record(0))

    def test_an_even_run_may_end_with_a_short_record(self, backend: Backend) -> None:
        backend.start_even_run("even", _MAX_RECORD_BYTES)
        for index, size in enumerate([_MAX_RECORD_BYTES, 1000]):
            backend.write("even", index, _record(size, index))
            _check(backend, "even", index, _record(size, index))

    def test_zeros_come_back(self, backend: Backend) -> None:
        zeros = np.zeros(_MAX_RECORD_BYTES, np.uint8)
        backend.write("a", 0, zeros)
        _check(backend, "a", 0, zeros)

    def test_runs_and_indices_are_kept_apart(self, backend: Backend) -> None:
        names = [("a", 1), ("a", 11), ("a", 10**9), ("a-1", 1), ("a1", 1)]
        backend.start_run("a-1", 100)
        backend.start_run("a1", 100)
        for seed, (run, index) in enumerate(names):
            backend.write(run, index, _record(100, seed))
        backend.delete(*names[0])
        for seed, (run, index) in enumerate(names[1:], start=1):
            _check(backend, run, index, _record(100, seed))

    def test_a_record_that_was_never_written_is_missing(self, backend: Backend) -> None:
        backend.delete("a", 0)
        _check_missing(backend, "a", 0, 100)

    def test_a_deleted_record_is_missing_and_can_be_written_again(self, backend: Backend) -> None:
        backend.write("a", 0, _record(_MAX_RECORD_BYTES))
        backend.delete("a", 0)
        _check_missing(backend, "a", 0, _MAX_RECORD_BYTES)
        backend.write("a", 0, _record(100, seed=1))
        _check(backend, "a", 0, _record(100, seed=1))

    def test_calls_from_many_threads(self, backend: Backend) -> None:
        def round_trip(index: int) -> None:
            data = _record(50_000 + index, index)
            backend.write("a", index, data)
            _check(backend, "a", index, data)
            backend.delete("a", index)

        with ThreadPoolExecutor(max(4, backend.concurrency)) as threads:
            list(threads.map(round_trip, range(16)))

    def test_two_backends_share_a_place(
        self, backend: Backend, uri: str, storage_options: dict[str, Any]
    ) -> None:
        backend.write("a", 0, _record(100, seed=1))
        with contextlib.closing(open_backend(uri, storage_options)) as other:
            other.start_run("a", 100)
            other.write("a", 0, _record(100, seed=2))
            _check(other, "a", 0, _record(100, seed=2))
        _check(backend, "a", 0, _record(100, seed=1))

    def test_an_ended_run_leaves_nothing(self, backend: Backend) -> None:
        before = sorted(self.raw_list())
        backend.start_run("b", _MAX_RECORD_BYTES)
        backend.write("b", 0, _record(_MAX_RECORD_BYTES))
        assert sorted(self.raw_list()) != before
        backend.delete("b", 0)
        backend.end_run("b")
        backend.end_run("never-started")
        assert sorted(self.raw_list()) == before

    def test_close_leaves_nothing(self, backend: Backend) -> None:
        backend.write("a", 0, _record(_MAX_RECORD_BYTES))
        backend.close()
        backend.close()
        _check_missing(backend, "a", 0, _MAX_RECORD_BYTES)
        assert self.raw_list() == []

    @pytest.mark.parametrize("size_bytes", [1000, _MAX_RECORD_BYTES])
    def test_the_place_holds_what_was_written(self, backend: Backend, size_bytes: int) -> None:
        backend.write("a", 3, _record(size_bytes))
        assert self.raw_read(backend, "a", 3)[:size_bytes] == _record(size_bytes).tobytes()

    def test_a_lost_record_raises(self, backend: Backend) -> None:
        backend.write("a", 0, np.zeros(_MAX_RECORD_BYTES, np.uint8))
        self.raw_remove(backend, "a", 0)
        _check_missing(backend, "a", 0, _MAX_RECORD_BYTES)

    def test_a_truncated_record_raises(self, backend: Backend) -> None:
        backend.write("a", 0, _record(_MAX_RECORD_BYTES))
        self.raw_truncate(backend, "a", 0)
        _check_missing(backend, "a", 0, _MAX_RECORD_BYTES)
