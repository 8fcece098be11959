"""Runs a loop a segment at a time."""
