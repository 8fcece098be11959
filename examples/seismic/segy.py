"""Models in SEG-Y, with one trace for each column. segyio decodes them; this checks the headers."""

import shutil
import tempfile
import warnings
from pathlib import Path

import numpy as np
import segyio

FORMATS = {1: "IBM floats", 5: "IEEE floats", 2: "32-bit integers", 3: "16-bit integers"}
FORMAT_BYTE = 3224
NUMBERS = ("cdp", "xline", "iline")
COORDINATES = (("cdpx", "cdpy"), ("sx", "sy"), ("gx", "gy"))


def read_segy(path, scales, is_vouched_for=False):
    """Return the traces in their order along the line. Times one of `scales`, they are in m/s."""
    # The sample format is a small number, so its two bytes show the file's byte order.
    endian = "little" if np.fromfile(path, "u1", 1, offset=FORMAT_BYTE).any() else "big"
    try:
        with segyio.open(path, ignore_geometry=True, endian=endian) as file:
            code, values = file.bin[segyio.BinField.Format], file.trace.raw[:]
            names = [*NUMBERS, *np.ravel(COORDINATES), "scalco"]
            headers = {name: file.attributes(getattr(segyio.su, name))[:] for name in names}
    except (RuntimeError, OSError, IndexError) as error:
        raise ValueError(
            f"{path} is not SEG-Y with traces of one length, or its format code is wrong: {error}"
        ) from None
    if not is_like_rock(values, scales) and (likely := likely_format(path, endian, scales)):
        doubt = (
            f"{path} has the format code {code}, by which its values run from {values.min():g} to "
            f"{values.max():g}. As {FORMATS[likely]} they would be usual velocities. If they are "
            f"that, set bytes 3225-3226 to {likely}."
        )
        if not is_vouched_for:
            raise ValueError(f"{doubt} If the values are right, pass --units m/s.")
        warnings.warn(doubt, stacklevel=3)
    return values[order_along_line(headers, path)]


def is_like_rock(values, scales):
    return any(1000 <= scale * float(np.median(values)) <= 8000 for scale in scales)


def likely_format(path, endian, scales):
    """Return a format code under which a copy of the file holds usual velocities, if any does."""
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copyfile(path, Path(folder) / "copy.sgy")
        for code in FORMATS:
            with copy.open("r+b") as file:
                file.seek(FORMAT_BYTE)
                file.write(code.to_bytes(2, endian))
            try:
                with segyio.open(copy, ignore_geometry=True, endian=endian) as file:
                    values = file.trace.raw[:]
            except RuntimeError:  # Samples of this size do not fill the file.
                continue
            if is_like_rock(values, scales):
                return code
    return None


def order_along_line(headers, path):
    """Return the order of the traces, by their numbers or else their coordinates.

    Headers that do not vary tell nothing, and a line may run either way.
    """
    traces = len(headers["cdp"])
    counts = {name: len(np.unique(headers[name])) for name in NUMBERS}
    if min(counts["iline"], counts["xline"]) > 1 and counts["iline"] + counts["xline"] <= traces:
        raise ValueError(
            f"{path} is a 3-D cube of {counts['iline']} inlines and {counts['xline']} crosslines. "
            "Save one inline of it, as segyio.tools.cube(path)[n] gives it, in a .npy file."
        )
    if 1 < counts["cdp"] < traces:
        raise ValueError(
            f"{path} has {traces} traces but only {counts['cdp']} CDP numbers, like a 3-D cube or "
            "gathers. Keep one trace for each place on one line."
        )
    places = coordinates(headers)
    along = places[:, np.ptp(places, axis=0).argmax()]
    key = next((headers[name] for name in NUMBERS if counts[name] == traces), along)
    order = np.arange(traces) if is_monotonic(key) else np.argsort(key, kind="stable")
    walked = np.linalg.norm(np.diff(places[order], axis=0), axis=1).sum()
    if not is_monotonic(along[order]) or walked > 1.5 * np.linalg.norm(np.ptp(places, axis=0)):
        raise ValueError(
            f"{path} has coordinates that do not follow one line in the order of the traces' "
            "numbers. Sort and renumber the traces; if it is a 3-D cube, keep one inline."
        )
    return order


def coordinates(headers):
    """Return each trace's x and y from the first pair of headers that varies, or else zeros."""
    # The scalar multiplies if it is positive, and divides if it is negative.
    scalar = headers["scalco"].astype(float)
    scale = np.abs(scalar).clip(min=1) ** np.sign(scalar)
    for pair in COORDINATES:
        places = np.stack([headers[name] * scale for name in pair], axis=1)
        if np.ptp(places, axis=0).any():
            return places
    return np.zeros((len(scale), 2))


def is_monotonic(values):
    steps = np.diff(values.astype(float))
    return (steps >= 0).all() or (steps <= 0).all()


def write_segy(path, values, spacing, units):
    spec = segyio.spec()
    spec.format = segyio.SegySampleFormat.IEEE_FLOAT_4_BYTE
    spec.tracecount, spec.samples = len(values), range(values.shape[1])
    # The sample interval has 15 bits, which in millimetres reach only to 32 m.
    interval, unit = (round(1000 * spacing), "MM") if spacing < 32.7 else (round(spacing), "M")
    with segyio.create(path, spec) as file:
        file.text[0] = segyio.create_text_header(
            {
                1: f"P VELOCITY IN {units.upper()}, IN DEPTH, ON A GRID OF {spacing:g} M",
                2: f"THE SAMPLE INTERVAL IS IN {unit}",
            }
        )
        file.bin.update(hdt=interval, dto=interval, mfeet=1)
        file.trace = np.ascontiguousarray(values)
        for index in range(len(values)):
            file.header[index] = {
                segyio.su.cdp: index + 1,
                segyio.su.cdpx: round(100 * spacing * index),
                segyio.su.scalco: -100,
                segyio.su.ns: values.shape[1],
                segyio.su.dt: interval,
            }
