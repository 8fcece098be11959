"""The loops. Read `sweeps` for the main idea, and `ops` for how JAX's transformations reach it."""
