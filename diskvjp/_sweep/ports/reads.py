"""Brings each segment the frames that its steps read from streams."""

from collections.abc import Iterable

from ..._bridge.channel import Token
from ..._loop.loop import Inputs
from ..._step.windows import StepXs, Windows
from ..driver import Port, Segment


class StreamReads(Port):
    """Reads what steps with any of these types of `xs` use, and no more."""

    def __init__(
        self, windows: Windows, args: Inputs, segment_length: int, readers: Iterable[StepXs]
    ) -> None:
        self._windows, self._args, self._length = windows, args, segment_length
        uses = zip(*(xs.frames for xs in readers), strict=True)
        self._wanted = [any(frame is not None for frame in each) for each in uses]

    def before(self, token: Token, segment: Segment) -> tuple[Token, Segment]:
        start, count = segment.start, segment.stop - segment.start
        read = self._windows.read
        frames = read(self._args, self._wanted, start, count, self._length, segment.is_last)
        return token, segment._replace(frames=frames)
