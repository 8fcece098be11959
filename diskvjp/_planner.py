"""Chooses a strategy, a segment length and the checkpoints within. Sizes in, plain data out.

The planner lists every plan on a coarse grid, drops those that exceed the budget, and predicts the
time of the rest. Of those that are about as fast as the fastest, the one that writes least sets the
strategy. The segment is then the shortest that is about as fast in an endless loop, so that memory
does not depend on the number of steps, and rounding has little time to grow in a recomputed
stretch. It measures nothing, so the same inputs give the same plan.

The store's reads and writes hide behind the steps, as long as they are the faster. The transfer of
a record between the device and the host does not: it stops the device, once in each sweep.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from ._binomial import blocks_run_past, fewest_slots
from ._sizes import format_size
from ._store import records_in_flight

STRATEGIES = ("auto", "residuals", "carries")
DEFAULT_MEMORY_BYTES = 256 * 2**20

# A loop that stops on a condition is planned as if it ran this long.
ASSUMED_STEPS = 4096
_MOST_REPEATS = 10
_MOST_CHECKPOINTS = 1024
_CPU_CACHE_BYTES = 32 * 2**20
_CACHE_BYTES_PER_SECOND = 3e9
_ABOUT_AS_FAST = 1.02
_ABOUT_AS_LONG = 1.12
# An accelerator's rates are rough, and recomputing is a sure cost: it must promise a clear gain.
_CLEARLY_FASTER = 1.15
_ENDLESS = 2**40
_LONGEST_SEGMENT = 2**20
_NO_TIME_SECONDS = 0.002
_FEW_BYTES = 64 * 2**20
_WINDOW_BYTES = 16 * 2**20
_WINDOW_STEPS = 8
_BUS_BYTES_PER_SECOND = 20e9
# Of an accelerator's memory: the default budget, and what that grows to for a large step.
_DEFAULT_SHARE = 0.45
_LARGEST_SHARE = 0.75


class _Machine(NamedTuple):
    operations_per_second: float
    seconds_per_equation: float
    stack_bytes_per_second: float
    """For a value that is put on a stack and taken off again."""


_CPU = _Machine(10e9, 5e-9, 3e9)
_ACCELERATOR = _Machine(1e12, 1e-6, 500e9)


class Transfer(NamedTuple):
    """A way for records to leave and reach the device, and how long each of the two stops it."""

    name: str
    bytes_per_second: float
    latency_seconds: float

    def seconds(self, record_bytes: int) -> float:
        return self.latency_seconds + record_bytes / self.bytes_per_second


def assumed_transfer(name: str, on_cpu: bool) -> Transfer:
    if on_cpu:  # There, checksums and system calls take from the computation too.
        return Transfer(name, 2.4e9, 750e-6)
    if name == "pinned":  # The device waits only for a copy within the host's memory.
        return Transfer(name, 20e9, 300e-6)
    return Transfer(name, 4e9, 200e-6)


@dataclasses.dataclass(frozen=True)
class Problem:
    """What the planner knows of a loop, on one device, and of its store.

    Attributes:
        length: The number of steps, or `None` for a loop that stops on a condition.
        carry_bytes: The part of the carry that the backward pass depends on.
        residual_bytes: What one step's VJP needs, apart from constants and `xs`.
        stored_carry_bytes: `carry_bytes` after compression.
        stored_residual_bytes: `residual_bytes` after compression.
        working_bytes: Memory in use whatever the plan.
        stacked_bytes: `xs` and `ys`, which stay in memory.
        operations: One step's work, in elementwise operations.
        equations: How many operations on arrays one step has.
        repeated_share: How much of that work a recomputed step does again. It leaves out what only
            `ys` and output buffers need.
        margin_bytes: How much more than `working_bytes` that may turn out to be.
        scan_bytes: What `lax.scan` keeps for one step, if that is not `residual_bytes`.
        lossy: Records are converted on the device, which takes a second buffer.
        in_pairs: Steps run two at a time if the tape allows, which spares copies of the carry.
        frame_bytes: What one step reads from streams and writes to targets.
        stream_bytes: The buffers for the reads and the gradients of streams that stay in a step.
        decision_bytes: What one step decides, which a record of a carry holds for each step.
        calls_host: Recomputing a step would call the user's Python, at a cost that cannot be seen.
        device_limit_bytes: All the memory that JAX may use on an accelerator, if that is known.
        transfer: If `None`, that of a callback, at the assumed speed.
    """

    length: int | None
    carry_bytes: int
    residual_bytes: int
    stored_carry_bytes: int
    stored_residual_bytes: int
    working_bytes: int
    stacked_bytes: int
    operations: float
    equations: float
    repeated_share: float = 1
    margin_bytes: int = 0
    scan_bytes: int | None = None
    lossy: bool = False
    in_pairs: bool = False
    frame_bytes: int = 0
    stream_bytes: int = 0
    decision_bytes: int = 0
    calls_host: bool = False
    on_cpu: bool = True
    device_limit_bytes: int | None = None
    transfer: Transfer | None = None
    bytes_per_second: float = 500e6
    latency_seconds: float = 0.0005
    cache_bytes: int = 0
    concurrency: int = 2
    max_bytes: int | None = None
    buffer_bytes: int | None = None


@dataclasses.dataclass(frozen=True)
class Plan:
    """What the gradient of a loop will do. Sizes are for one device. Print it to read it.

    Attributes:
        strategy: `"residuals"` or `"carries"`.
        length: The number of steps. For a while loop it is `None`, as are the totals.
        segment_length: Steps per record.
        tape_length: How many steps' residuals are on the device at once.
        checkpoints: How many carries are kept on the device to reverse a segment that is longer
            than its tape. They are placed on the binomial schedule.
        segments: The number of records.
        record_bytes: The size of one record.
        bytes_written: The size of them all, before any lossless compression.
        device_bytes: The predicted working memory, without inputs, outputs and their cotangents.
        host_bytes: The most that the write queue or the prefetch will hold, with any pinned buffer.
        recomputed_steps: Forward steps beyond the one sweep that `lax.scan` makes.
        scan_bytes: What `lax.scan` would keep for the same gradient.
        stacked_bytes: The size of `xs` and `ys`, which stay in memory.
        decision_bytes: What a record of a carry also holds for each step, so that recomputing
            decides as the forward pass did.
        transfer: `"callback"`, or `"pinned"` if the store asks for that and the budget has room.
        stream_bytes: The part of `device_bytes` for frames whose index depends on the state, and
            for those on their way to a stream's gradient.
    """

    strategy: str
    length: int | None
    segment_length: int
    tape_length: int
    checkpoints: int
    segments: int | None
    record_bytes: int
    bytes_written: int | None
    device_bytes: int
    host_bytes: int
    recomputed_steps: int | None
    scan_bytes: int | None
    stacked_bytes: int
    decision_bytes: int = 0
    transfer: str = "callback"
    stream_bytes: int = 0

    def in_steps(self, stride: int, length: int | None) -> "Plan":
        """Return it for the user's `length` steps, if it was made for whole strides of them."""
        if stride == 1:
            return self
        for_all = lambda total: total and total * (length or 0) // (stride * (self.length or 1))
        return dataclasses.replace(
            self,
            length=length,
            segment_length=self.segment_length * stride,
            tape_length=self.tape_length * stride,
            recomputed_steps=self.recomputed_steps and self.recomputed_steps * stride,
            scan_bytes=for_all(self.scan_bytes),
            stacked_bytes=for_all(self.stacked_bytes),
            decision_bytes=_divide(self.decision_bytes, stride),
        )

    def __str__(self) -> str:
        segments = "any number" if self.segments is None else f"{self.segments:,}"
        steps = lambda count: "1 step" if count == 1 else f"{count:,} steps"
        rows = {
            "strategy": self.strategy,
            "segments": f"{segments} of {steps(self.segment_length)}",
        }
        if self.length is None and self.segments == 0:
            rows["segments"] = "none: it is recomputed from its inputs"
        if self.checkpoints:
            rows["checkpoints"] = (
                f"{self.checkpoints:,} within a segment, and a tape of {steps(self.tape_length)}"
            )
        rows["device memory"] = format_size(self.device_bytes)
        rows["host memory"] = format_size(self.host_bytes)
        rows["one record"] = format_size(self.record_bytes)
        if self.transfer != "callback":
            rows["transfer"] = self.transfer
        if self.length is not None:
            rows["written"] = format_size(self.bytes_written or 0)
            rows["recomputed"] = f"{self.recomputed_steps:,} steps, for a loop of {self.length:,}"
            rows["lax.scan keeps"] = format_size(self.scan_bytes or 0)
        if self.stacked_bytes > self.device_bytes:
            rows["note"] = (
                f"stacked xs and ys take {format_size(self.stacked_bytes)} and dominate memory; "
                "to avoid that, reduce ys into the carry and compute xs in the body"
            )
        return "\n".join(f"{name:<15} {text}" for name, text in rows.items())


NO_STEPS = Plan(
    strategy="carries",
    length=0,
    segment_length=1,
    tape_length=1,
    checkpoints=0,
    segments=0,
    record_bytes=0,
    bytes_written=0,
    device_bytes=0,
    host_bytes=0,
    recomputed_steps=0,
    scan_bytes=0,
    stacked_bytes=0,
)


class _Option(NamedTuple):
    strategy: str
    segment_length: int
    tape_length: int
    checkpoints: int = 0


@functools.lru_cache(maxsize=256)
def choose_plan(
    problem: Problem, strategy: str, segment_length: int | None, memory_bytes: int | None
) -> Plan:
    """Return the best plan that keeps to what the user fixed.

    Raises:
        ValueError: No such plan fits in `memory_bytes`.
    """
    if memory_bytes:
        return _plan_within(problem, strategy, segment_length, memory_bytes)
    budget = _default_budget(problem, least_bytes(problem, strategy, segment_length))
    plan = _plan_within(problem, strategy, segment_length, budget)
    if problem.device_limit_bytes is None:
        return plan
    return _leanest(problem, plan, segment_length)


def usual_budget_bytes(device_limit_bytes: int | None) -> int:
    """Return the default budget of a loop whose step is not large."""
    if device_limit_bytes is None:
        return DEFAULT_MEMORY_BYTES
    return max(DEFAULT_MEMORY_BYTES, int(_DEFAULT_SHARE * device_limit_bytes))


def _default_budget(problem: Problem, least: int) -> int:
    limit, roomy = problem.device_limit_bytes, 2 * least
    if limit is not None:
        roomy = min(roomy, max(least, int(_LARGEST_SHARE * limit)))
    return max(usual_budget_bytes(limit), roomy)


def _leanest(problem: Problem, plan: Plan, segment_length: int | None) -> Plan:
    """Halve a plan's memory for as long as that costs neither time nor recomputation."""
    finite = dataclasses.replace(problem, length=_steps(problem))
    roomiest, seconds = seconds_for(finite, plan)
    floor = max(DEFAULT_MEMORY_BYTES, least_bytes(problem, plan.strategy, segment_length))
    while (budget := plan.device_bytes // 2) >= floor:
        leaner = _plan_within(problem, plan.strategy, segment_length, budget)
        totals, its_seconds = seconds_for(finite, leaner)
        recomputes_more = (totals.recomputed_steps or 0) > (roomiest.recomputed_steps or 0)
        too_many_bytes = (totals.bytes_written or 0) > (problem.max_bytes or math.inf)
        if its_seconds > _ABOUT_AS_FAST * seconds or recomputes_more or too_many_bytes:
            break
        plan = leaner
    return plan


def _plan_within(problem: Problem, strategy: str, segment_length: int | None, budget: int) -> Plan:
    needs = {
        option: _device_bytes(problem, option) + problem.margin_bytes
        for option in _options(problem, strategy, segment_length)
    }
    least = min(needs.values())
    if least > budget:
        raise too_little_memory(budget, least, strategy, segment_length)
    options = [
        _with_more_checkpoints(problem, option, budget - need)
        for option, need in needs.items()
        if need <= budget
    ]
    written = {option: _written_bytes(problem, option) for option in options}
    allowed = max(problem.max_bytes or math.inf, min(written.values()))
    options = [option for option in options if written[option] <= allowed]
    if problem.calls_host:
        options = [option for option in options if option.strategy == "residuals"] or options
    seconds = {option: _seconds(problem, option) for option in options}
    if not problem.on_cpu:
        seconds |= {each: _CLEARLY_FASTER * seconds[each] for each in options if each.checkpoints}
    is_free = segment_length is None
    enough = _ABOUT_AS_FAST * min(seconds.values()) + is_free * _NO_TIME_SECONDS
    best = min(
        (option for option in seconds if seconds[option] <= enough),
        key=lambda option: (
            option.checkpoints > 0,
            is_free and option.checkpoints > 0 and _is_ragged(problem, option),
            max(written[option], is_free * _FEW_BYTES),
            option.strategy == "carries",
            option.segment_length if option.strategy == "carries" else 0,
            seconds[option],
        ),
    )
    if is_free and best == _stretched(best, best.segment_length):  # Its memory follows its length.
        length = min(_steady_length(problem, best, budget), _steps(problem))
        alike = [each for each in seconds if each == _stretched(best, each.segment_length)]
        steady = _stretched(best, length)
        best = _close_to(problem, steady, alike, _written_bytes(problem, steady) <= allowed)
    return _describe(problem, best)


def too_little_memory(
    memory_bytes: int, enough_bytes: int, strategy: str, segment_length: int | None
) -> ValueError:
    fixed = []
    if strategy != "auto":
        fixed.append(f"strategy={strategy!r}")
    if segment_length is not None:
        fixed.append(f"segment_length={segment_length}")
    condition = f" with {' and '.join(fixed)}" if fixed else ""
    alternative = ", or let the planner choose" if fixed else ""
    return ValueError(
        f"memory is {format_size(memory_bytes)}, but this loop's gradient needs at least "
        f"{format_size(enough_bytes)}{condition}. Pass memory={enough_bytes} or more{alternative}."
    )


def least_bytes(problem: Problem, strategy: str, segment_length: int | None) -> int:
    """Return the smallest budget for which `choose_plan` finds a plan."""
    options = _options(problem, strategy, segment_length)
    return min(_device_bytes(problem, option) for option in options) + problem.margin_bytes


def seconds_for(problem: Problem, plan: Plan) -> tuple[Plan, float]:
    """Return the plan with its totals for this problem's length, and its predicted time."""
    option = _Option(plan.strategy, plan.segment_length, plan.tape_length, plan.checkpoints)
    return _describe(problem, option), _seconds(problem, option)


def seconds_of_work(operations: float, equations: float, on_cpu: bool) -> float:
    machine = _CPU if on_cpu else _ACCELERATOR
    return operations / machine.operations_per_second + equations * machine.seconds_per_equation


def most_window_bytes(frame_bytes: int, buffer_bytes: int | None) -> int:
    """Return the most that a segment's frames should take, since the host holds them too."""
    if buffer_bytes is None:
        return max(_WINDOW_BYTES, _WINDOW_STEPS * frame_bytes)
    return max(frame_bytes, buffer_bytes // 4)


def _options(problem: Problem, strategy: str, segment_length: int | None) -> Iterator[_Option]:
    steps = _steps(problem)
    if segment_length is not None:
        lengths = [min(segment_length, problem.length or segment_length)]
    else:
        divisors = (length for length in range(1, min(steps, 256) + 1) if steps % length == 0)
        evened = (min(steps, n + n % 2) for n in _part_lengths(steps) if problem.in_pairs)
        lengths = sorted({*_part_lengths(steps), *divisors, *evened})
        lengths = [length for length in lengths if _has_room_for_frames(problem, length)]
    for length in lengths:
        if strategy != "carries":
            yield _Option("residuals", length, length)
        if strategy != "residuals":
            for tape_length in _part_lengths(length):
                checkpoints = fewest_slots(_divide(length, tape_length), _MOST_REPEATS)
                yield _Option("carries", length, tape_length, checkpoints)


def _steady_length(problem: Problem, like: _Option, budget_bytes: int) -> int:
    """Return the shortest segment that is about as fast as any, once a loop's ends do not count."""
    is_cached = problem.length and _written_bytes(problem, like) <= problem.cache_bytes
    endless = dataclasses.replace(problem, length=_ENDLESS, cache_bytes=2**200 * bool(is_cached))
    options = (_stretched(like, length) for length in _grid(_LONGEST_SEGMENT))
    seconds = {
        option.segment_length: _seconds(endless, option)
        for option in (like, *options)
        if _device_bytes(problem, option) + problem.margin_bytes <= budget_bytes
        and _has_room_for_frames(problem, option.segment_length)
        and option.checkpoints <= _MOST_CHECKPOINTS
    }
    enough = _ABOUT_AS_FAST * min(seconds.values())
    return min(length for length in seconds if seconds[length] <= enough)


def _stretched(like: _Option, length: int) -> _Option:
    """Return it for another segment: one tape for all of that, or a checkpoint for every block."""
    tape_length = min(like.tape_length, length) if like.checkpoints else length
    return _Option(like.strategy, length, tape_length, _divide(length, tape_length) - 1)


def _close_to(problem: Problem, ideal: _Option, options: list[_Option], is_valid: bool) -> _Option:
    """Return the tidiest option that is about as long as the ideal, or else the ideal itself."""
    distance = lambda option: abs(math.log(option.segment_length / ideal.segment_length))
    near = [option for option in options if distance(option) <= math.log(_ABOUT_AS_LONG)]
    if not near:
        return ideal if is_valid else min(options, key=distance)
    flaws = lambda option: (_is_ragged(problem, option), _splits_a_pair(problem, option))
    return min(near, key=lambda option: (*flaws(option), distance(option)))


def _has_room_for_frames(problem: Problem, segment_length: int) -> bool:
    most_bytes = most_window_bytes(problem.frame_bytes, problem.buffer_bytes)
    return segment_length * problem.frame_bytes <= most_bytes


def _is_ragged(problem: Problem, option: _Option) -> bool:
    """A last segment or block of another length is more to compile."""
    steps = problem.length or 0
    is_uneven = steps % option.segment_length or option.segment_length % option.tape_length
    return bool(is_uneven) or _splits_a_pair(problem, option)


def _splits_a_pair(problem: Problem, option: _Option) -> bool:
    return problem.in_pairs and option.tape_length % 2 == 1


def _with_more_checkpoints(problem: Problem, option: _Option, spare_bytes: int) -> _Option:
    useful = _divide(option.segment_length, option.tape_length) - 1
    affordable = option.checkpoints + spare_bytes // max(1, problem.carry_bytes)
    return option._replace(checkpoints=min(useful, affordable, _MOST_CHECKPOINTS))


def _part_lengths(total: int) -> list[int]:
    """Return, for many numbers of parts, the shortest length that divides `total` into them."""
    return sorted({_divide(total, _divide(total, length)) for length in _grid(total)})


def _grid(most: int) -> Iterator[int]:
    value = 1
    while value < most:
        yield value
        value += 1 + value // 8
    if most:
        yield most


def _divide(total: int, part: int) -> int:
    return -(-total // part)


def _steps(problem: Problem) -> int:
    return ASSUMED_STEPS if problem.length is None else max(1, problem.length)


def _record_bytes(problem: Problem, option: _Option) -> int:
    if option.strategy == "carries":
        return problem.stored_carry_bytes + option.segment_length * problem.decision_bytes
    return option.segment_length * problem.stored_residual_bytes


def _written_bytes(problem: Problem, option: _Option) -> int:
    if option.strategy == "residuals":
        return _steps(problem) * problem.stored_residual_bytes
    return _divide(_steps(problem), option.segment_length) * _record_bytes(problem, option)


def _device_bytes(problem: Problem, option: _Option) -> int:
    stacks = option.tape_length * problem.residual_bytes + option.checkpoints * problem.carry_bytes
    record = stacks if option.strategy == "residuals" else problem.carry_bytes
    windows = option.segment_length * problem.frame_bytes
    decisions = option.segment_length * _decision_bytes(problem, option)
    total = problem.working_bytes + stacks + windows + decisions + problem.stream_bytes
    if problem.lossy:
        total += record
    if _transfer(problem).name == "pinned":
        # On a CPU the pinned buffer is in the same memory, where it can share a conversion's.
        records = 3 if problem.on_cpu and not problem.lossy else 2
        total += records * _record_bytes(problem, option)
    return total


def _transfer(problem: Problem) -> Transfer:
    return problem.transfer or assumed_transfer("callback", problem.on_cpu)


def _decision_bytes(problem: Problem, option: _Option) -> int:
    return problem.decision_bytes if option.strategy == "carries" else 0


def _recomputed_steps(option: _Option, steps: int) -> int:
    def within(span: int) -> int:
        blocks = _divide(span, option.tape_length)
        return span + option.tape_length * blocks_run_past(blocks, option.checkpoints)

    if option.strategy == "residuals":
        return 0
    whole, rest = divmod(steps, option.segment_length)
    return whole * within(option.segment_length) + within(rest)


def _seconds(problem: Problem, option: _Option) -> float:
    machine = _CPU if problem.on_cpu else _ACCELERATOR
    steps, record_bytes = _steps(problem), _record_bytes(problem, option)
    segments = _divide(steps, option.segment_length)
    step = seconds_of_work(problem.operations, 1 + problem.equations, problem.on_cpu)
    again = problem.repeated_share * step
    copies = not (problem.in_pairs and option.tape_length > 1)
    if copies and problem.carry_bytes > _CPU_CACHE_BYTES:  # Then the step waits for memory.
        wait = problem.carry_bytes / machine.stack_bytes_per_second
        step, again = step + wait, again + wait

    stacked: float = problem.residual_bytes * steps
    if option.checkpoints:  # Then a tape of one step is no stack at all.
        stacked *= option.tape_length > 1
        stacked += problem.carry_bytes * steps / option.tape_length
    forward = steps * step
    backward = steps * step + _recomputed_steps(option, steps) * again
    backward += stacked / machine.stack_bytes_per_second

    stops = 2 * _transfer(problem).seconds(record_bytes)
    if problem.frame_bytes:
        stops += 2 * _transfer(problem).latency_seconds
    in_flight = min(problem.concurrency, records_in_flight(record_bytes, problem.buffer_bytes))
    is_cached = _written_bytes(problem, option) <= problem.cache_bytes and problem.length
    moving = record_bytes / (_CACHE_BYTES_PER_SECOND if is_cached else problem.bytes_per_second)
    one_way = segments * max(moving, (moving + problem.latency_seconds) / in_flight)
    # Nothing hides the read of the last record, nor its write if it comes after the last step.
    turn = (moving + problem.latency_seconds) * (2 if option.strategy == "residuals" else 1)
    if _transfer(problem).name == "pinned" and not problem.on_cpu:
        one_way = max(one_way, segments * record_bytes / _BUS_BYTES_PER_SECOND)
    return max(forward, one_way) + max(backward, one_way) + segments * stops + turn


def _describe(problem: Problem, option: _Option) -> Plan:
    length, record_bytes = problem.length, _record_bytes(problem, option)
    segments = None if length is None else _divide(length, option.segment_length)
    buffered = records_in_flight(record_bytes, problem.buffer_bytes)
    buffered = min(buffered, buffered if segments is None else segments)
    if _transfer(problem).name == "pinned":
        buffered += 1
    return Plan(
        strategy=option.strategy,
        length=length,
        segment_length=option.segment_length,
        tape_length=option.tape_length,
        checkpoints=option.checkpoints,
        segments=segments,
        record_bytes=record_bytes,
        bytes_written=None if length is None else _written_bytes(problem, option),
        device_bytes=_device_bytes(problem, option),
        host_bytes=record_bytes * buffered,
        recomputed_steps=None if length is None else _recomputed_steps(option, length),
        scan_bytes=None
        if length is None
        else length * (problem.scan_bytes or problem.residual_bytes),
        stacked_bytes=problem.stacked_bytes,
        decision_bytes=_decision_bytes(problem, option),
        transfer=_transfer(problem).name,
        stream_bytes=problem.stream_bytes,
    )
