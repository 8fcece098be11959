import pytest

from .jobs import Job


@pytest.fixture
def job(tmp_path, monkeypatch):
    """A job that saves a point after every segment."""
    monkeypatch.setenv("DISKVJP_STORE", str(tmp_path / "store"))
    monkeypatch.setenv("DISKVJP_RESUME", "job")
    monkeypatch.setenv("DISKVJP_RESUME_EVERY", "0s")
    return Job(tmp_path / "store")
