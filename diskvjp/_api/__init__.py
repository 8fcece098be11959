"""What users call: the loops, `checkpoint`, `offload`, `explain` and `verify`."""
