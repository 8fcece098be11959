"""Brings each segment the frames that its steps read from streams."""

from collections.abc import Iterable

from ..._bridge.channel import Token
from ..._loop.loop import Inputs
from ..._step.windows import StepXs, Windows
from ..._tracing.trees import Tree, get_row
from ..driver import Index, Port, Segment


class StreamReads(Port):
    """Reads what steps with any of these types of `xs` use, and no more."""

    def __init__(
        self, windows: Windows, args: Inputs, segment_length: int, readers: Iterable[StepXs]
    ) -> None:
        self._windows, self._args, self._length = windows, args, segment_length
        self._wanted = [any(each) for each in zip(*map(_read_by, readers), strict=True)]

    def before(self, token: Token, segment: Segment) -> tuple[Token, Segment]:
        start, count = segment.start, segment.stop - segment.start
        read = self._windows.read
        frames = read(self._args, self._wanted, start, count, self._length, segment.is_last)
        return token, segment._replace(frames=lambda at, _: get_row(frames, at - start))


class SingleReads(Port):
    """Lets each step read for itself, in a loop that may be too short to fill a window."""

    def __init__(self, windows: Windows, args: Inputs) -> None:
        self._windows, self._args = windows, args

    def before(self, token: Token, segment: Segment) -> tuple[Token, Segment]:
        def frames(at: Index, types: StepXs) -> Tree:
            return self._windows.read_one(self._args, at, _read_by(types))

        return token, segment._replace(frames=frames)


def _read_by(types: StepXs) -> list[bool]:
    return [frame is not None for frame in types.frames]
