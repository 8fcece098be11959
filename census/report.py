"""From the workers' rows to a Markdown table, and a line for each target that is missed.

Every comparison is written so that a NaN misses its target.
"""

from collections.abc import Iterator, Sequence

from .catalog import CASES, Race, Row

MOST_ERROR = 1e-3
MOST_GROWTH = 1.3
MOST_MISESTIMATE = 0.2
MOST_TIME_RATIO = 1.5

_mib = lambda size: f"{size / 2**20:,.1f}"

# heading: (what it shows of each length, how)
_COLUMNS = {
    "steps": ("steps", "{:,}".format),
    "plain, MiB": ("plain_bytes", _mib),
    "`offload`, MiB": ("wrapped_bytes", _mib),
    "`explain` / XLA": ("explained_share", "{:.2f}".format),
    "plain, s": ("plain_seconds", "{:.2f}".format),
    "`offload`, s": ("wrapped_seconds", "{:.2f}".format),
    "written, MiB": ("written_bytes", _mib),
    "error": ("error", "{:.0e}".format),
}


def of_surveys(rows: Sequence[Row]) -> tuple[str, list[str]]:
    lines, misses = [], _failures(rows)
    for row in rows:
        if "failure" not in row:
            case = CASES[row["name"]]
            note = ", against `jacfwd`" if "lengths" in row and not case.reversible else ""
            label = {"simulator": f"{row['name']} {row['version']}{note}", "JAX": row["jax"]}
            cells = _cells(row.get("lengths", [])) | _verdict_cells(row)
            lines.append(label | cells | {"warnings": str(len({*row["warnings"]}))})
            misses += [f"{row['name']}: {miss}" for miss in dict.fromkeys(_survey_misses(row))]
    return _markdown(lines), misses


def of_races(races: Sequence[Race], rows: Sequence[Row]) -> tuple[str, list[str]]:
    lines, misses = [], _failures(rows)
    for race, row in zip(races, rows, strict=True):
        if "failure" not in row:
            ratio = row["wrapped_seconds"] / row["plain_seconds"]
            verdict = {"ratio": f"{ratio:.2f}", "target": str(race.most_ratio)}
            lines.append({"against": race.rival} | _cells([row]) | verdict)
            misses += [f"{race.rival}: {miss}" for miss in _race_misses(race, row, ratio)]
    return _markdown(lines), misses


def _survey_misses(row: Row) -> Iterator[str]:
    if "lengths" in row:
        yield from _length_misses(row)
    if report := row.get("verification"):
        if not report["ok"]:
            yield f"`verify` fails: {'; '.join(report['notes'])}"
        if not row["verified_records"]:
            yield "the store was not used"
        yield from row["inexact"][:1]
    yield from row["warnings"]


def _length_misses(row: Row) -> Iterator[str]:
    short, long = row["lengths"]
    if not long["wrapped_bytes"] < MOST_GROWTH * short["wrapped_bytes"]:
        yield f"memory grows {long['wrapped_bytes'] / short['wrapped_bytes']:.2f} times"
    for length in (short, long):
        if not length["taken"]:
            yield "no loop was taken"
        if length["wrapped_bytes"] - length["cotangent_bytes"] > length["budget_bytes"]:
            yield f"it exceeds its budget of {_mib(length['budget_bytes'])} MiB"
        if "error" in length:
            yield from _gradient_misses(length)
        if not abs(length["explained_share"] - 1) <= MOST_MISESTIMATE:
            yield f"`explain` gives {length['explained_share']:.2f} of XLA's memory"
    if "plain_seconds" in long and CASES[row["name"]].reversible:
        ratio = long["wrapped_seconds"] / long["plain_seconds"]
        if not ratio <= MOST_TIME_RATIO:
            yield f"`offload` takes {ratio:.2f} of plain JAX's time"
    yield from (f"grows: {array}" for array in long["growing"])


def _race_misses(race: Race, row: Row, ratio: float) -> Iterator[str]:
    yield from _gradient_misses(row)
    if not ratio <= race.most_ratio:
        yield f"`offload` takes {ratio:.2f} of its time"
    if row["wrapped_bytes"] > row["plain_bytes"]:
        yield "`offload` takes more memory"


def _gradient_misses(row: Row) -> Iterator[str]:
    if not row["error"] <= MOST_ERROR:
        yield f"the gradient is off by {row['error']:.0e} at {row['steps']:,} steps"
    if not row["records_read"]:
        yield "the store was not used"


def _failures(rows: Sequence[Row]) -> list[str]:
    return [f"{row['name']}: {row['failure']}" for row in rows if "failure" in row]


def _cells(lengths: Sequence[Row]) -> dict[str, str]:
    return {
        heading: " → ".join(show(length[key]) for length in lengths)
        for heading, (key, show) in _COLUMNS.items()
        if lengths and key in lengths[0]
    }


def _verdict_cells(row: Row) -> dict[str, str]:
    if not (report := row.get("verification")):
        return {}
    verdict, method = "ok" if report["ok"] else "FAILED", report["method"].partition(" (")[0]
    return {
        "`verify`": f"{verdict}: {report['gradient_error']:.0e} by {method}",
        "bit for bit": "no" if row["inexact"] else "yes",
    }


def _markdown(lines: Sequence[dict[str, str]]) -> str:
    if not lines:
        return ""
    headings, *cells = (f"| {' | '.join(row)} |" for row in (lines[0], *map(dict.values, lines)))
    return "\n".join([headings, "|---" * len(lines[0]) + "|", *cells])
