"""All that pyarrow reads and writes: Parquet, Arrow IPC and data frames."""
