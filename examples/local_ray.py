"""A Ray on this machine that talks to loopback only, for the example, tests and benchmarks."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock


@contextlib.contextmanager
def local_ray() -> Iterator[None]:
    """Start Ray with two CPUs, and stop it at the end. It reads its settings on import."""
    if "ray" in sys.modules:
        raise RuntimeError("local_ray() must come before the first `import ray`")
    with tempfile.TemporaryDirectory() as home:
        # Without this file, Ray asks the clouds' metadata addresses where it is.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        settings = {
            "HOME": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_DATA_USAGE_DISABLED": "1",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # It means 127.0.0.1, on Linux too.
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        with mock.patch.dict(os.environ, settings):
            import ray

            ray.init(num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1")
            try:
                yield
            finally:
                ray.shutdown()
