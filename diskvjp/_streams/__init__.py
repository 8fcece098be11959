"""Arrays that stay in the user's own files, and are read or written a few frames at a time.

| file | job |
|---|---|
| `api` | `stream` and `write_stream` |
| `views` | a stream within a trace, and a scan over such |
| `ops` | the operations `Whole`, `Rows` and `Put` |
| `sources`, `cursors` | on the host: which array a key names, and reading it ahead |
| `targets` | on the host: writing behind the computation |
| `limits` | how long each may wait, and how much it may hold |
| `arrays` | what is particular to Zarr, h5py, xarray and memmaps |

A step reads or writes with one call to the host. `_step/windows.py` makes that one for a segment.
"""
