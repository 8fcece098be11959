"""The operations that a loop turns into, and how JAX differentiates and batches them."""
