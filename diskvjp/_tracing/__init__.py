"""Tools for traced functions and their types. They know nothing of loops or stores."""
