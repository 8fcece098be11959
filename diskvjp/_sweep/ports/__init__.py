"""What passes between the device and the host around each segment. No port knows of another."""
