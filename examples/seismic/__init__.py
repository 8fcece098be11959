"""The parts of `fwi.py`. Models are indexed (x, depth), and units are metres and seconds.

wave       the propagator, whose time loop is the only place where diskvjp comes in
survey     sources, receivers, the wavelet and the time step
inversion  the misfit, frequency continuation, preconditioning and L-BFGS-B
cluster    shots on the workers of a Dask cluster
models     the built-in velocity model, and files
segy       models in SEG-Y
plots      the picture
"""
