import fdtdx
import jax

CELL = 100e-9


def inverse_design(steps, checkpoints=8):
    """Shape a slab so that it passes the most of a plane wave to a small detector."""
    gradient = fdtdx.GradientConfig(method="checkpointed", num_checkpoints=checkpoints)
    config = fdtdx.SimulationConfig(
        time=1.0, grid=fdtdx.UniformGrid(spacing=CELL), backend="cpu", gradient_config=gradient
    )
    config = config.aset("time", steps * config.time_step_duration)

    volume = fdtdx.SimulationVolume(partial_grid_shape=(24, 24, 32))
    walls = fdtdx.BoundaryConfig.from_uniform_bound(thickness=4)
    boundaries, constraints = fdtdx.boundary_objects_from_config(walls, volume)
    source = fdtdx.UniformPlaneSource(
        partial_grid_shape=(16, 16, 1),
        wave_character=fdtdx.WaveCharacter(wavelength=1.55e-6),
        fixed_E_polarization_vector=(1, 0, 0),
        direction="+",
    )
    slab = fdtdx.Device(
        name="slab",
        partial_grid_shape=(12, 12, 4),
        partial_voxel_grid_shape=(1, 1, 4),
        materials={"air": fdtdx.Material(), "glass": fdtdx.Material(permittivity=2.25)},
        param_transforms=[],
    )
    detector = fdtdx.PoyntingFluxDetector(name="flux", partial_grid_shape=(4, 4, 1), direction="+")
    for part, height in ((source, -0.6), (slab, 0), (detector, 0.6)):
        constraints.append(part.place_relative_to(volume, (0, 1, 2), (0, 0, 0), (0, 0, height)))

    key = jax.random.key(0)
    parts = [volume, *boundaries.values(), source, slab, detector]
    objects, arrays, design, config, _ = fdtdx.place_objects(parts, config, constraints, key)

    def loss(design, arrays):
        arrays, shaped, _ = fdtdx.apply_params(arrays, objects, design, key)
        _, arrays = fdtdx.run_fdtd(arrays, shaped, config, key, show_progress=False)
        return -arrays.detector_states["flux"]["poynting_flux"].mean() / CELL**2

    return loss, design, arrays
