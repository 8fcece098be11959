"""The passes by which `offload` turns a whole program into one whose gradient is flat in memory.

Each takes a traced function and returns an equal one. A pass acts only on equations that it knows,
and leaves the rest exactly as JAX would run them.

| pass | what it does |
|---|---|
| `marking` | marks the terms that `sample_every` samples |
| `equinox` | opens Equinox's checkpointed loop, so that its `while` can be taken |
| `lanes` | gives a vmapped while loop one condition for all lanes, which `lane_axes` finds |
| `fusing` | joins two scans whose trajectories meet |
| `producers` | makes a scan's `xs` inside it |
| `consumers` | moves what follows a scan into it, and reduces over time as it goes |
| `running` | makes a `cumsum`, or a reduction over `bins`, one more output of the scan |
| `second_run` | runs a scan again for what needs both its frames and a result of all of them |
| `streams` | turns the uses of a stream into reads of a few frames |
| `copies` | gives a loop to a use of a stream that has none |
| `spilling`, `buffers` | send what is still stacked to the store, to come back as a stream |
| `choice` | takes the loops that matter, and shares the budget among them |

`precision` keeps the sums over steps, of values and of cotangents, as accurate as they were.
`restructure` puts those up to `copies` in order. `growth` then says what still grows.
"""
