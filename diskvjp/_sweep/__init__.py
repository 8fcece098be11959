"""Runs a loop a segment at a time. JAX never transforms this code: it is traced at compile time.

| file | job |
|---|---|
| `sweeps` | puts a loop's forward and backward sweep together from the rest; start here |
| `driver` | the one loop over segments |
| `courses` | which segment comes next, and what is done in it: forward, backward or alongside |
| `strategy`, `carries`, `residuals` | what a record holds, and how a segment is undone from it |
| `ports/` | what passes between the device and the host around each segment |
| `stepper`, `repeat`, `revolve` | the steps within a segment |
| `backward_step` | the step that a strategy runs over the residuals |
| `drift` | checks that a recomputed segment ends where the first run did |
| `buffering` | takes caches and queues to the reads and `Add`s that stay in a step |
| `finite` | `check_finite` |
| `streaming` | the sweep of a loop that is not differentiated |
"""
