"""Decides whether a loop's sweeps can be resumed, and names them.

A sweep is named by a hash of all that decides its results: its program here, while it is traced,
and its inputs at run time (`_bridge/points.py`). So anything that has changed is a miss, never a
stale hit, and a script that is run again needs no notion of which iteration it is in.
"""

import dataclasses
import functools
from typing import Any

from ..._bridge.channel import Channel
from ..._bridge.lossy import LOSSY
from ..._bridge.points import Points, SavedPoints
from ..._bridge.resumable import Task, warn_of_no_name
from ..._loop.adjoint import Adjoint
from ..._loop.loop import Inputs, Loop
from ..._plan.identity import name_of, software
from ..._plan.planning import is_rehearsing, plan_of
from ..._plan.stored_plan import entry_for
from ..._store import Outline
from ..._streams.gradients import adds_frames
from ..._tracing.fingerprint import NoFingerprintError, fingerprint
from ..._tracing.op import is_sweep_nested
from ..._tracing.staged import memoized
from ..._tracing.trees import Mask, Tree
from ..resumed_streams import WrittenRows, targets_of, with_data_for_keys


def is_resumable(loop: Loop) -> bool:
    """Only the outermost sweep keeps points: it runs those in its step again as it needs to."""
    if is_rehearsing() or is_sweep_nested() or loop.options.store.open().job is None:
        return False
    return _has_name(loop)


@dataclasses.dataclass(frozen=True)
class Resuming:
    """Makes the points of the sweeps on one set of inputs. None are saved unless `is_on`."""

    loop: Loop
    channel: Channel
    args: Inputs
    is_on: bool

    def forward(self, wanted_ys: Mask, writes: bool) -> Points:
        if not self.is_on:
            return Points()
        targets = targets_of(self.loop) if writes else []
        witness = functools.partial(WrittenRows, targets) if targets else None
        return self._points("forward", (wanted_ys, len(targets)), self._inputs(), witness)

    def backward(self, adjoint: Adjoint, cotangents: Tree) -> Points:
        """One that adds to a stream's gradient runs whole, as that sum cannot be rolled back."""
        if not self.is_on or adds_frames(adjoint.backward.jaxpr):
            return Points()
        return self._points("backward", adjoint.backward, (self._inputs(), cotangents))

    def replay(self) -> Points:
        """A replay belongs to its backward sweep, and goes by that one's name."""
        return self._points("replay", (), ()) if self.is_on else Points()

    def _inputs(self) -> Tree:
        return with_data_for_keys(self.loop, self.args, self.channel.record_type.shards)

    def _points(self, kind: str, program: Any, inputs: Tree, witness: Any = None) -> Points:
        loop, plan, records = self.loop, plan_of(self.loop), self.channel.record_type
        compression = loop.options.compression
        cut = f"{plan.strategy} {plan.segment_length} {compression or 'uncompressed'}"
        if plan.decision_bytes:
            cut += f" {plan.decision_bytes}"
        # A plan changes a result by more than rounding only if records are lossy.
        lossy_cut = cut if compression in LOSSY else None
        try:  # Work that was not checked may hide the very step that is now looked for.
            name = fingerprint(name_of(loop), program, lossy_cut, loop.options.check_finite)
        except NoFingerprintError as cause:
            _warn(loop, cause)
            return Points()
        outline = Outline(loop.source, loop.length, cut, records.layout)
        task = Task(kind, name, outline, entry_for(loop, plan), software(), witness)
        return SavedPoints(task, records.shards, inputs)


@memoized
def _has_name(loop: Loop) -> bool:
    try:
        name_of(loop)
        targets_of(loop)
        if adjoint := loop.gradient():  # Say so now, and not after the forward sweep.
            fingerprint(adjoint.backward)
    except NoFingerprintError as cause:
        _warn(loop, cause)
        return False
    return True


def _warn(loop: Loop, cause: NoFingerprintError) -> None:
    if job := loop.options.store.open().job:
        warn_of_no_name(job, loop.source, cause)
