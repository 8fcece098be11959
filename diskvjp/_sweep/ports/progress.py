"""Tells the user after each segment how far a sweep has come: on a bar, or through a function."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..._bridge.channel import Token, abandoning_on_error
from ..._bridge.shards import WORD, Shards
from ..._loop.loop import Loop
from ..driver import Index, Port, Segment

_UNKNOWN = -1


class Progress(Port):
    """Reports one sweep.

    Args:
        name: `"forward"`, `"backward"` or `"replay"`.
        steps: How many the sweep has, if that is known.
        reverse: It takes its segments last to first.
        record_bytes: The size of one record, from which a bar shows the store's rate.
    """

    def __init__(
        self,
        loop: Loop,
        name: str,
        steps: Index | int | None,
        reverse: bool = False,
        record_bytes: int = 0,
    ) -> None:
        self._shards, self._steps, self._reverse = Shards.of(loop.types), steps, reverse
        self._stride, self._name, progress = loop.stride, name, loop.options.progress
        self._tell = _Bars(record_bytes) if progress is True else progress

    def after(self, token: Token, segment: Segment) -> Token:
        if not self._tell:
            return token
        steps = jnp.asarray(_UNKNOWN if self._steps is None else self._steps, np.int32)
        done = steps - segment.start if self._reverse else segment.stop
        facts = done, steps, jnp.asarray(segment.is_intact), segment.is_last
        # The host's function lives as long as the program, and must not hold this trace's values.
        tell, name, stride = self._tell, self._name, self._stride

        def on_host(shard: Any, token: Any, done: Any, steps: Any, *flags: Any) -> Sequence[Any]:
            is_intact, is_last = flags
            total = None if steps == _UNKNOWN else int(steps) * stride
            if shard == 0 and is_intact:
                tell(name, int(done) * stride, total)
            if isinstance(tell, _Bars) and shard == 0 and (is_last or not is_intact):
                tell.close()
            return (np.uint32(token),)

        return self._shards.ask(abandoning_on_error(on_host), [WORD], token, *facts)[0]


class _Bars:
    """Shows a new bar each time that its sweep runs."""

    def __init__(self, record_bytes: int) -> None:
        self._record_bytes, self._records = record_bytes, 0
        self._bar: Any = None

    def __call__(self, name: str, done: int, total: int | None) -> None:
        from tqdm.auto import tqdm

        if self._bar is None or done <= self._bar.n:  # Its last run may have ended with an error.
            self.close()
            self._bar, self._records = tqdm(desc=name, total=total, initial=done, unit="step"), 0
            return
        bar, self._records = self._bar, self._records + 1
        if self._record_bytes and (seconds := bar.format_dict["elapsed"]):
            rate = self._records * self._record_bytes / seconds
            bar.set_postfix_str(f"{rate / 1e6:.1f} MB/s", refresh=False)
        bar.update(done - bar.n)

    def close(self) -> None:
        bar, self._bar = self._bar, None
        if bar is not None:
            bar.close()
