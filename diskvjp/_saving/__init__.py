"""`save` and `load`, for hand-written derivative rules."""
