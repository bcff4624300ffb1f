"""What every stage runs on: the stage protocol, buffers, time slices and worker threads."""
