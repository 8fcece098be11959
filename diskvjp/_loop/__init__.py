"""A loop as plain data, and the pairs of steps that its derivatives are made of."""
