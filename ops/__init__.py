"""What does the work behind `pipeline`. Nothing here is public."""
