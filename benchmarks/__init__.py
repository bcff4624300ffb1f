"""Speed, as ratios beside a peer in one run. Run a module with `python -m benchmarks.NAME`."""
