"""Measures a loop, and settles its plan."""
