"""Public simulators under `offload`, unedited, each used as its own tutorial uses it."""
