"""Velocity models: a built-in one, and files in NumPy's format, in SEG-Y or of raw floats."""

import math
import warnings

import numpy as np

from .segy import read_segy, write_segy

SEGY = (".sgy", ".segy")
UNITS = {"m/s": 1, "km/s": 1000, "ft/s": 0.3048}


def layered_model(width=160, depth=56):
    """Return folded and faulted layers under water, with a slow lens among them."""
    x, z = np.meshgrid(np.linspace(0, 1, width), np.linspace(0, 1, depth), indexing="ij")
    folded = z + 0.12 * np.exp(-(((x - 0.35) / 0.2) ** 2)) * z - 0.09 * (x > 0.82 - 0.25 * z)
    speeds = np.array([1800, 2150, 1950, 2450, 2250, 2800])
    velocity = speeds[np.digitize(folded, [0.24, 0.38, 0.52, 0.66, 0.8])]
    velocity[((x - 0.35) / 0.09) ** 2 + ((z - 0.55) / 0.06) ** 2 < 1] = 1800
    velocity[z < 0.1] = 1500
    return velocity.astype(np.float32)


def read_model(path, shape=None, axes=None, units=None):
    """Return a file's velocities in m/s, indexed (x, depth).

    `axes` is "zx" for an array that is indexed (depth, x). Where `axes` or `units` is left out,
    the values must look like "xz" and m/s.
    """
    if is_raw(path):
        values = read_raw(path, shape, axes)
    elif path.suffix.lower() in SEGY:
        scales = [UNITS[units]] if units else UNITS.values()
        values, axes = read_segy(path, scales, is_vouched_for=units == "m/s"), "xz"
    else:
        values = read_npy(path)
    if axes == "zx":
        values = values.T
    if shape and values.shape != tuple(shape):
        hint = "--axes" if values.shape[::-1] == tuple(shape) else "--shape"
        raise ValueError(
            f"{path} has {values.shape[0]} x {values.shape[1]} cells in x and depth, but "
            f"{shape[0]} x {shape[1]} are expected. Check {hint}."
        )
    velocity = in_metres_per_second(values, units, path)
    if not axes and lies_on_its_side(velocity):
        doubt = (
            f"{path} changes far more along x than with depth. Pass --axes zx if it is indexed "
            "(depth, x), or --axes xz if it is right."
        )
        if not is_raw(path):
            raise ValueError(doubt)
        warnings.warn(doubt, stacklevel=2)  # --shape has said which axis is which.
    return velocity


def is_raw(path):
    return path.suffix.lower() not in (".npy", *SEGY)


def read_npy(path):
    with path.open("rb") as file:
        try:
            values = np.lib.format.read_array(file).squeeze()
        except ValueError as error:
            raise ValueError(f"{path} is not a .npy file of numbers: {error}") from None
    if values.ndim != 2 or values.dtype.kind not in "fiu":
        raise ValueError(
            f"{path} holds {values.dtype} of shape {values.shape}, not a 2-D array of velocities."
        )
    return values


def read_raw(path, shape, axes):
    size, expected = path.stat().st_size, 4 * math.prod(shape)
    if size != expected:
        raise ValueError(
            f"{path} has {size:,} bytes, but {shape[0]} x {shape[1]} float32 values take "
            f"{expected:,}. Check --shape. Unless its name ends in .npy, .sgy or .segy, a file "
            "must hold float32 values and no header."
        )
    # In the wrong byte order, velocities become absurdly large or small.
    orders = [np.fromfile(path, dtype) for dtype in ("<f4", ">f4")]
    flat = max(orders, key=lambda flat: np.count_nonzero((flat > 0.01) & (flat < 1e5)))
    values = flat.reshape(shape[::-1] if axes == "zx" else shape)
    roughness = lambda rows: np.abs(np.diff(rows, axis=0)).sum()
    if axes != "xz" and roughness(flat.reshape(values.shape[::-1])) < 0.6 * roughness(values):
        raise ValueError(
            f"{path} looks scrambled as {shape[0]} x {shape[1]} cells. Swap the numbers of "
            "--shape, or say what varies fastest in the file: --axes zx for x, or xz for depth."
        )
    return values


def in_metres_per_second(values, units, path):
    velocity = np.ascontiguousarray(values.astype(float) * UNITS[units or "m/s"], np.float32)
    lowest, highest = velocity.min(), velocity.max()
    if not 10 < lowest <= highest < 20_000:
        hint = "Every cell needs a velocity between 10 and 20,000 m/s."
        if not units and 0.01 < lowest <= highest < 20:
            hint = "If that is km/s, pass --units km/s."
        raise ValueError(
            f"{path} does not hold velocities in {units or 'm/s'}: its values run from "
            f"{values.min():g} to {values.max():g}. {hint}"
        )
    if not units and lowest > 4500 and highest > 7000:
        warnings.warn(
            f"Nothing in {path} is slower than {lowest:.0f} m/s. Do you need --units ft/s?",
            stacklevel=3,
        )
    return velocity


def lies_on_its_side(velocity):
    """The earth's velocity changes mostly with depth."""
    return velocity.mean(axis=1).std() > 2 * velocity.mean(axis=0).std()


def write_model(path, velocity, spacing, axes=None, units=None):
    """Write a file that `read_model` reads back, given the same `axes` and `units`."""
    values = (velocity / UNITS[units or "m/s"]).astype("<f4")
    if path.suffix.lower() in SEGY:
        return write_segy(path, values, spacing, units or "m/s")
    values = np.ascontiguousarray(values.T if axes == "zx" else values)
    with path.open("wb") as file:
        values.tofile(file) if is_raw(path) else np.save(file, values)
