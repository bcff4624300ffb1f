"""The actors: state that tasks, threads and loops share."""
