"""The strategy `"carries"`: a record is a segment's first carry, and what its steps decided.

To undo a segment, its steps run again from that carry, follow those decisions, and fill a tape. If
the tape is shorter than the segment, that goes in *blocks* of the tape's length, which `revolve`
reaches from checkpoints. Where the last block ends is compared with the next record (`drift`).
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from .._bridge.record import RecordType
from .._bridge.shards import Shards
from .._plan.records import carry_record
from .._planner import Plan
from .._step.decisions import script_of, unscripted
from .._step.parts import Parts
from .._tracing.staged import Staged
from .._tracing.trees import Tree, keep
from .drift import Check, Signature, Signer
from .driver import Index, Segment
from .repeat import parts_of
from .revolve import Revolve
from .stepper import Stepper
from .strategy import Strategy, Undo, Undoing


class _Stacks(NamedTuple):
    checkpoints: Tree
    tape: Tree


class _Blocks(NamedTuple):
    """What undoing a block changes. `end` is that of the segment, once that has been reached."""

    back: Tree
    tape: Tree
    end: Signature | None


class Carries(Strategy):
    full_rows = 1

    def __init__(self, stepper: Stepper, parts: Parts, plan: Plan) -> None:
        super().__init__(stepper, parts, plan)
        script = script_of(parts) if plan.decision_bytes else None
        self._script = script or unscripted(parts)
        self.is_record_early = self.is_linear_map_free = not plan.decision_bytes
        self._plain = parts.rerun(self._script.following, with_residuals=False)
        self._taping = parts.rerun(self._script.following, with_residuals=True)
        self._signer = Signer(stepper.loop, parts.carry_types, stepper.args)
        blocks = parts_of(plan.segment_length, plan.tape_length)
        self._revolve = Revolve(plan.checkpoints, blocks) if plan.checkpoints else None

    def record_type(self, shards: Shards) -> RecordType:
        types = self.parts.carry_types, self._script.types
        return carry_record(self.stepper.loop, *types, shards, self.plan.segment_length)

    def rows_for(self, steps: Any) -> Any:
        return parts_of(steps, self.plan.segment_length)

    def recording_step(self) -> Staged:
        return self._script.deciding

    def to_tape(self, stored: Tree, decisions: Tree) -> Tree:
        return decisions if self.plan.decision_bytes else ()

    def record_of(self, segment: Segment) -> Tree:
        return keep(segment.carry, self.parts.needed), segment.tape or ()

    def with_record(self, segment: Segment, record: Tree) -> Segment:
        carry, decisions = record
        return segment._replace(carry=carry, decisions=decisions)

    def steps_run_again(self) -> list[Staged]:
        return [self._taping]

    def room(self) -> Tree:
        checkpoints = self._revolve and self._revolve.empty_stack(self.parts.carry_types)
        return _Stacks(checkpoints, self.empty_tape(self._taping, self.plan.tape_length))

    def seal(self, carry: Tree) -> jax.Array:
        return self._signer.seal(carry)

    def first_check(self, seal: jax.Array | None) -> Check:
        return self._signer.first_check(seal)

    def undo(self, segment: Segment, undo: Undo, state: Undoing) -> Undoing:
        """Without a `check`, nothing is signed. Without `room`, the segment has its own."""
        length, check, room = self.plan.tape_length, state.check, state.room or self.room()
        # Taken first, so that XLA may let the steps overwrite the carry.
        start = check and self._signer.sign(segment.carry)

        def advance(carry: Tree, block: Index, later_block: Index) -> Tree:
            start, stop = segment.start + block * length, segment.start + later_block * length
            return self.advance(segment, carry, start, stop)

        def undo_block(carry: Tree, block: Index, blocks: _Blocks) -> _Blocks:
            return self._undo_block(segment, undo, carry, segment.start + block * length, blocks)

        blocks, checkpoints = _Blocks(state.back, room.tape, check and self._signer.unknown()), None
        if self._revolve:
            count = parts_of(segment.stop - segment.start, length)
            blocks, checkpoints = self._revolve.visit(
                count, segment.carry, room.checkpoints, advance, undo_block, blocks
            )
        else:
            blocks = undo_block(segment.carry, jnp.int32(0), blocks)
        if check and start and blocks.end:
            check = self._signer.compare(check, segment, start, blocks.end)
        return Undoing(blocks.back, check, state.room and _Stacks(checkpoints, blocks.tape))

    def advance(self, segment: Segment, carry: Tree, start: Index, stop: Index) -> Tree:
        """Run whole blocks again, without a tape."""
        first, counts = self.stepper.start(self._plain, carry, start), {self.plan.tape_length}
        return self.stepper.advance(self._plain, segment, first, stop, counts).carry

    def apply(self, segment: Segment, linear: Undo, back: Tree) -> tuple[Tree, Tree]:
        """Each step's residuals are used at once, so this needs no tape."""
        segment = segment._replace(decisions=segment.decisions or ())

        def one(done: Index, both: tuple[Tree, Tree]) -> tuple[Tree, Tree]:
            at = segment.start + done
            carry, _, stored = self.stepper.step(self._taping, segment, both[0], at)
            return carry, linear(at, stored, both[1])

        count = segment.stop - segment.start
        return self.stepper.singly().repeat(count, self.segment_counts, one, (segment.carry, back))

    def _undo_block(
        self, segment: Segment, undo: Undo, carry: Tree, start: Index, blocks: _Blocks
    ) -> _Blocks:
        stepper, length, tape = self.stepper, self.plan.tape_length, blocks.tape
        stop = start + jnp.minimum(length, segment.stop - start)
        if length == 1 and self._revolve:
            # With no tape in between, XLA can fuse the step with its backward step.
            last = lambda: stepper.step(self._plain, segment, carry, start).carry
            stored = stepper.step(self._taping, segment, carry, start).residuals
            back = undo(start, stored, blocks.back)
        else:
            first = stepper.start(self._taping, carry, start, tape)
            taped = stepper.advance(self._taping, segment, first, stop, self.block_counts)
            last, tape = lambda: taped.carry, taped.tape
            back = self.over_tape(undo, start, stop, tape, blocks.back, reverse=True)
        if blocks.end is None:
            return _Blocks(back, tape, None)
        sign = lambda: self._signer.sign(last())
        if not self._revolve:
            return _Blocks(back, tape, sign())
        return _Blocks(back, tape, lax.cond(stop == segment.stop, sign, lambda: blocks.end))
