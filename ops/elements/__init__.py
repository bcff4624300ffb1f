"""What elements are made of: structure, rows, collating, padding, sizes, specs and draws."""
