"""Arrays that stay in the user's own files, and are read or written a few frames at a time.

| file | job |
|---|---|
| `api`, `dimensions` | `stream` and `write_stream`; which axis is time |
| `standin`, `handles` | `Stream`, and the numbers by which it passes through JAX |
| `views` | a stream within a trace, and a scan over such |
| `ops` | the operations `Whole`, `Rows` and `Put` |
| `gradients`, `sums` | a stream's gradient; on the host, adding it up in its target |
| `perturbed` | a stream as a function of a few numbers, for `verify` |
| `spills`, `scratch` | a trajectory that is streamed from the store; on the host, its array |
| `sources`, `cursors` | on the host: which array and region a key names, and reading it ahead |
| `caches`, `queues` | on the device: frames that a step may read soon, or has added |
| `targets` | on the host: writing behind the computation |
| `division` | which part each device reads or writes |
| `limits` | how long each may wait, and how much it may hold |
| `arrays` | any array of the user's: one lock, retries, exact conversion, blocks of whole chunks |
| `libraries` | all that is particular to NumPy, Zarr, h5py, netCDF4, xarray, dask or TensorStore |

A step reads or writes with one call to the host. `_step/windows.py` makes that one for a segment,
or `_step/traffic.py` one for many steps.
"""
