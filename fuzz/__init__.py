"""A differential fuzzer: generated programs must give plain JAX's results. See docs/fuzzing.md.

A program is plain data. Each family (`loops`, `trajectories`, `solvers`) has a strategy `programs`,
which draws one, and a function `build`, which interprets it into JAX.
"""
