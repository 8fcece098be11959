"""One module for each library, which knows nothing of diskvjp.

A builder takes a number of steps, and returns a loss followed by its arguments. The gradient is
that with respect to the first argument; the others are data.
"""
