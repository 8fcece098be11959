"""The bridge between computations and stores: the only place that makes host callbacks."""
