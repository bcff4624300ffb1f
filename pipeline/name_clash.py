"""Importing this makes sure that the name `ops` leads to our package, or explains why it does not.

Users have files of that name, and PyPI has a project. Where ours lies beside `pipeline` proves
nothing: pip installs that project into the same folder, and some deployments move the two apart.
"""

import importlib.util
import sys


def _clash(place: object) -> ImportError:
    return ImportError(
        f"aiodataset needs its own package 'ops', but that name leads to {place}. If that is "
        "yours, rename it, or move it into a package of yours. If it was installed, as PyPI's "
        "'ops' may have been, run 'pip uninstall ops' and then reinstall aiodataset, or give each "
        "a virtual environment of its own.",
        name="ops",
    )


def _check() -> None:
    if "ops" in sys.modules:
        place = getattr(sys.modules["ops"], "__file__", None) or sys.modules["ops"]
    elif (spec := importlib.util.find_spec("ops")) is None:
        raise _clash("nothing")
    elif spec.submodule_search_locations is None:
        raise _clash(spec.origin)  # Without importing it: a lone file may be a script.
    else:
        place = spec.origin or f"a folder with no __init__.py, {[*spec.submodule_search_locations]}"
    try:
        from ops import PART_OF_AIODATASET  # noqa: F401
    except Exception as error:  # Another's `__init__.py` may fail in any way among our files.
        raise _clash(place) from error


_check()
