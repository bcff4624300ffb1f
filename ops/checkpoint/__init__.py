"""Taking a checkpoint of a run, checking that one fits a plan, and resuming from it."""
