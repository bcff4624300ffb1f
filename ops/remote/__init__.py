"""Runs stages in other processes: one set of stages, over a pool of processes or of Ray actors."""
