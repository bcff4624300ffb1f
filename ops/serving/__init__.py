"""The parts of the `Batcher`."""
