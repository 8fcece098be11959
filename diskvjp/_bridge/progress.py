"""Progress bars for the sweeps."""

from typing import Any


class Progress:
    """One bar at a time, which counts segments and shows the records' throughput."""

    def __init__(self, shown: bool, record_bytes: int) -> None:
        self._shown = shown
        self._record_bytes = record_bytes
        self._bar: Any = None

    def start(self, title: str, segments: int | None) -> None:
        self.stop()
        if self._shown:
            from tqdm.auto import tqdm

            self._bar = tqdm(desc=title, total=segments, unit="segment")

    def advance(self) -> None:
        if (bar := self._bar) is not None:
            if seconds := bar.format_dict["elapsed"]:
                rate = (bar.n + 1) * self._record_bytes / seconds
                bar.set_postfix_str(f"{rate / 1e6:.1f} MB/s", refresh=False)
            bar.update()

    def stop(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
