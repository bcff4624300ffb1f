"""What does the work behind `pipeline`. Nothing here is public."""

PART_OF_AIODATASET = True
"""By this, `pipeline` tells this package from others of its name."""
