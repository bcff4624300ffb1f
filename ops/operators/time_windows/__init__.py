"""`window_by_time`: which windows a time is in, when they close, and the stages that fill them."""
