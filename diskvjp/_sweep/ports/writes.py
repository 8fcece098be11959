"""Takes from each segment the frames that its steps write to targets."""

from ..._bridge.channel import Token
from ..._step.windows import Windows
from ..driver import Port, Segment


class StreamWrites(Port):
    def __init__(self, windows: Windows) -> None:
        self._windows = windows

    def after(self, token: Token, segment: Segment) -> Token:
        self._windows.write(segment.deliveries, segment.is_last)
        return token
