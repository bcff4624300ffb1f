"""Optional dependencies, imported on first use."""

import importlib
from typing import Any


def require(module: str, extra: str, feature: str) -> Any:
    """Import `module`, or say which install command would provide it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{feature} needs {module}, which the extra 'aiodataset[{extra}]' provides. "
            f'In a checkout of aiodataset, run: pip install ".[{extra}]"',
            name=error.name,
        ) from error
