"""The `diskvjp` command: look into a store, clean it, or measure it."""

import argparse
import contextlib
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass

import jax

from ._backends import default_uri, normalize_uri, open_backend, redact
from ._backends.credentials import describe
from ._backends.folder import OPENING_SECONDS, Entry, Folder
from ._backends.jobs import JobFolder, clean_job_name, find_jobs
from ._backends.measure import measure
from ._backends.opening import open_folder
from ._backends.scratch import Owner, Scratch, find_scratches
from ._backends.zarr import remove_empty_root_group
from ._errors import StoreError, last_line
from ._plan.device import remember
from ._sizes import format_duration, format_size, parse_duration, parse_size
from ._store import TRANSFERS
from ._sweep.round_trip import measure_transfer

_STATES = {True: "alive", False: "dead", None: "unknown"}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    args = _parser().parse_args(argv)
    uri = ""
    try:
        uri = _choose_uri(args.uri)
        if args.command == "bench":
            _bench(uri, parse_size(args.size, "--size"))
            return 0
        with contextlib.closing(open_folder(uri, {}, OPENING_SECONDS)) as folder:
            with folder.promptly(OPENING_SECONDS):
                scratches = find_scratches(folder)
            if args.command == "ls":
                _ls(folder, scratches)
            elif args.resume is not None:
                _clean_job(folder, clean_job_name(args.resume, "--resume"), args.dry_run)
            else:
                _clean(folder, scratches, args.older_than, args.dry_run)
    except Exception as error:  # It may be a driver's, whose traceback could show a credential.
        message = describe(error, uri, {}).removeprefix("ValueError: ").removeprefix("StoreError: ")
        place = "" if redact(uri) in message else f"{redact(uri)}: "
        print(f"diskvjp: {place}{message}", file=sys.stderr)
        return 1
    return 0


def _choose_uri(argument: str | None) -> str:
    return default_uri() if argument is None else normalize_uri(argument)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="diskvjp", description="Look after diskvjp's stores.")
    commands = parser.add_subparsers(dest="command", required=True)
    ls = commands.add_parser("ls", help="list runs and resumable jobs with their sizes and ages")
    clean = commands.add_parser("clean", help="remove what dead processes left")
    bench = commands.add_parser("bench", help="measure bandwidth and latency")
    for command in (ls, clean, bench):
        command.add_argument(
            "uri", nargs="?", metavar="URI", help="default: DISKVJP_STORE, else the default folder"
        )
    clean.add_argument("--dry-run", action="store_true", help="only say what would be removed")
    what = clean.add_mutually_exclusive_group()
    what.add_argument("--resume", metavar="NAME", help="remove this resumable job, and no more")
    what.add_argument(
        "--older-than",
        type=_parse_age,
        metavar="AGE",
        help="remove what has not been written to for AGE, such as 90m, 12h or 7d, even if its "
        "owner cannot be told to be dead, and nothing younger",
    )
    bench.add_argument("--size", default="256MiB", help="how much to write (default: %(default)s)")
    return parser


@dataclass(frozen=True)
class _Inventory:
    """What a scratch folder holds."""

    owner: Owner | None
    is_alive: bool | None
    runs: dict[str, list[Entry]]
    files: list[Entry]


def _survey(scratch: Scratch) -> _Inventory | None:
    """Look into a scratch folder, or return `None` if it is another user's."""
    try:
        runs = scratch.runs()
        files = scratch.owner_files() + [file for run in runs.values() for file in run]
        return _Inventory(*scratch.owner(time.time()), runs, files)
    except PermissionError:
        return None


def _ls(folder: Folder, scratches: list[Scratch]) -> None:
    rows = [["FOLDER / RUN", "OWNER", "STATE", "FILES", "SIZE", "AGE"]]
    for scratch in scratches:
        survey = _survey(scratch)
        if survey is None:
            rows.append([scratch.name, "another user", _STATES[None], "?", "?", "?"])
            continue
        if not survey.files:  # Some object stores go on listing a prefix that has been emptied.
            continue
        owner = f"{survey.owner.host}:{survey.owner.pid}" if survey.owner else "?"
        rows.append([scratch.name, owner, _STATES[survey.is_alive], *_totals(survey.files)])
        rows += [[f"  {run}", "", "", *_totals(files)] for run, files in survey.runs.items()]
    jobs = [["RESUMABLE JOB", "FILES", "SIZE", "AGE", "PROGRESS"]]
    jobs += filter(None, map(_job_row, find_jobs(folder)))
    tables = [_table(each) for each in (rows, jobs) if len(each) > 1]
    print("\n\n".join(tables) or f"diskvjp has nothing in {folder.location}.")


def _job_row(job: JobFolder) -> list[str] | None:
    try:
        if not (files := job.all_files()):
            return None
        name = str((job.description() or {}).get("name", job.name))
        return [name if name.isprintable() else ascii(name), *_totals(files), job.progress()]
    except StoreError:
        return [job.name, *_totals(files), "in a later format, which needs a newer diskvjp"]
    except PermissionError:
        return [job.name, "?", "?", "?", "another user's"]


def _table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _clean_job(folder: Folder, name: str, dry_run: bool) -> None:
    job = JobFolder.of(folder, name)
    job.description()  # It raises if the format is a later one.
    if not (files := job.all_files()):
        raise ValueError(f"There is no resumable job {name!r}. `diskvjp ls` lists those there are.")
    if not dry_run:
        job.remove()
        remove_empty_root_group(folder)
    size = format_size(sum(file.size_bytes for file in files))
    print(f"{'Would remove' if dry_run else 'Removed'} the job {name!r} ({size}).")


def _clean(
    folder: Folder, scratches: list[Scratch], older_than_seconds: float | None, dry_run: bool
) -> None:
    freed_bytes = 0
    for scratch in scratches:
        survey = _survey(scratch)
        reason = _reason_to_keep(survey, older_than_seconds) if survey else "it is another user's"
        if reason or not survey:
            print(f"Kept {scratch.name}: {reason}.")
            continue
        if not dry_run:
            scratch.remove_runs()
            scratch.remove()
        size_bytes = sum(file.size_bytes for file in survey.files)
        freed_bytes += size_bytes
        verb = "Would remove" if dry_run else "Removed"
        print(f"{verb} {scratch.name} ({format_size(size_bytes)}).")
    if not dry_run:
        with contextlib.suppress(PermissionError):
            remove_empty_root_group(folder)
    print(
        f"{'Would free' if dry_run else 'Freed'} {format_size(freed_bytes)} in {folder.location}."
    )


def _reason_to_keep(survey: _Inventory, older_than_seconds: float | None) -> str | None:
    if survey.is_alive:
        return "its owner is alive"
    if older_than_seconds is None:
        is_dead = survey.is_alive is False
        return None if is_dead else "its owner may be alive, so only --older-than removes it"
    age_seconds = _age_seconds(survey.files)
    if age_seconds is None:
        return "its age is unknown" if survey.files and older_than_seconds else None
    is_old = age_seconds >= older_than_seconds
    return None if is_old else f"it was written to {format_duration(age_seconds)} ago"


def _bench(uri: str, total_bytes: int) -> None:
    with contextlib.closing(open_backend(uri)) as backend:
        speed = measure(backend, total_bytes)
    cache = {
        True: "bypassed: the files were flushed to the disk, and read from it",
        False: "not bypassed, so the figures may be those of RAM",
        None: "none on this host, though a server may have its own",
    }[speed.bypassed_page_cache]
    slower = min(speed.write_bytes_per_second, speed.read_bytes_per_second)
    print(f"write       {format_size(speed.write_bytes_per_second)}/s")
    print(f"read        {format_size(speed.read_bytes_per_second)}/s")
    print(f"latency     {speed.latency_seconds * 1e3:.3g} ms")
    print(f"page cache  {cache}")
    _bench_transfers(total_bytes)
    print("\nTo give these figures to the planner:")
    print(
        f"diskvjp.open_store({redact(uri)!r}, bytes_per_second={slower:.3g}, "
        f"latency_seconds={speed.latency_seconds:.3g})"
    )


def _bench_transfers(total_bytes: int) -> None:
    """Print how long the copy of a record stops the device. Keep an accelerator's figures."""
    for name in TRANSFERS:
        try:
            device = jax.local_devices()[0]
            transfer = measure_transfer(name, device, total_bytes)
        except Exception as error:  # The store's figures are worth having without a device.
            print(f"transfer    {name} failed: {last_line(error)}")
            continue
        rate, latency_ms = format_size(transfer.bytes_per_second), transfer.latency_seconds * 1e3
        print(f"transfer    {name} on {device.device_kind}: {rate}/s and {latency_ms:.3g} ms")
        if device.platform != "cpu":
            print(f"            The planner will read this from {remember(device, transfer)}")


def _totals(files: list[Entry]) -> list[str]:
    age_seconds = _age_seconds(files)
    age = "?" if age_seconds is None else format_duration(age_seconds)
    return [str(len(files)), format_size(sum(file.size_bytes for file in files)), age]


def _age_seconds(files: list[Entry]) -> float | None:
    """Return the time since the last write, if it is known."""
    newest = max((file.modified for file in files), default=0)
    return max(0, time.time() - newest) if newest else None


def _parse_age(text: str) -> float:
    try:
        return parse_duration(text, "AGE")
    except ValueError as error:
        raise argparse.ArgumentTypeError(error) from None
