"""The gradient of `wave` by Deepwave's scalar propagator, with its disk storage.

It runs as a script, in a Python that has Deepwave and need not have JAX. The first line of input
names a folder that holds `problem.npz`. Each further line asks for one gradient.
"""

import importlib.metadata
import json
import sys
import warnings

import deepwave
import numpy as np
import torch


def gradient(problem: dict[str, torch.Tensor], folder: str) -> np.ndarray:
    """With unit spacing and time step, the model is the square of the speed."""
    model, source = problem["model"].clone().requires_grad_(), problem["source"]
    # Deepwave scales a source by minus the model, and records before a step rather than after it.
    wavelet = torch.nn.functional.pad(problem["wavelet"], (0, 1)) / -model[tuple(source)]
    *_, traces = deepwave.scalar(
        model.sqrt(),
        grid_spacing=1.0,
        dt=1.0,
        source_amplitudes=wavelet[None, None],
        source_locations=source[None, None],
        receiver_locations=problem["receivers"][None],
        accuracy=2,
        pml_width=0,
        pml_freq=0.04,  # Unused, but it would be estimated by an FFT.
        courant_number=0.7,  # The default would split each step in two.
        check_output_finite=False,
        storage_mode="disk",
        storage_path=folder,
    )
    traces[..., 1:].square().mean().backward()
    return model.grad.numpy()


if __name__ == "__main__":
    # As XLA does. A wave's front is full of subnormal numbers, which are slow.
    torch.set_flush_denormal(True)
    warnings.simplefilter("ignore", deepwave.ZeroWidthFaceWarning)  # `wave` reflects too.
    folder = json.loads(sys.stdin.readline())
    problem = {name: torch.tensor(each) for name, each in np.load(f"{folder}/problem.npz").items()}
    print(json.dumps({"version": importlib.metadata.version("deepwave")}), flush=True)
    for _ in sys.stdin:
        np.save(file := f"{folder}/deepwave.npy", gradient(problem, folder))
        print(json.dumps({"gradient_file": file}), flush=True)
