"""Another `ops` hides ours. Each test runs a script against a copy of the two packages."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.processes import ROOT

JOB = "from pipeline import Dataset\nprint(list(Dataset.range(3)))\n"


@pytest.fixture
def run(tmp_path):
    """Writes files, and runs the first. The folders `installed` and `other` are on its path."""
    (tmp_path / "installed").mkdir()
    for package in ("pipeline", "ops"):
        shutil.copytree(ROOT / package, tmp_path / "installed" / package)

    def run(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        path = os.pathsep.join(str(tmp_path / folder) for folder in ("other", "installed"))
        command = [sys.executable, tmp_path / next(iter(files))]
        environment = os.environ | {"PYTHONPATH": path}
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    return run


@pytest.mark.parametrize(
    "files",
    [
        pytest.param({"job.py": JOB, "ops.py": "print('deploying')"}, id="a script"),
        pytest.param({"ops.py": JOB}, id="the program itself"),
        pytest.param({"job.py": "import ops", "ops.py": JOB}, id="a module that imports us"),
        pytest.param({"job.py": JOB, "ops/__init__.py": JOB}, id="a package that imports us"),
        pytest.param({"job.py": JOB, "other/ops/__init__.py": ""}, id="earlier on the path"),
        pytest.param(
            {"job.py": JOB, "installed/ops/__init__.py": "from . import storage\nstorage.SQLite"},
            id="installed over ours",
        ),
    ],
)
def test_the_error_names_what_hides_ours_and_the_cure(files, run, tmp_path):
    result = run(files)

    last_line = result.stderr.splitlines()[-1]
    assert last_line.startswith("ImportError: aiodataset needs its own package 'ops'")
    assert str(tmp_path / [*files][-1]) in last_line
    assert "rename it" in last_line
    assert "pip uninstall ops" in last_line
    assert result.stdout == ""


def test_uninstalling_the_other_ops_is_said_to_have_broken_ours(run, tmp_path):
    (tmp_path / "installed/ops/__init__.py").unlink()
    # The checkout leaves the path, or its own `ops` would be found instead.
    script = """import os, sys
sys.path = [folder for folder in sys.path if not os.path.isfile(folder + "/ops/__init__.py")]
"""

    assert "reinstall aiodataset" in run({"job.py": script + JOB}).stderr


def test_ours_may_lie_apart_from_pipeline_and_behind_a_plain_folder(run, tmp_path):
    shutil.move(tmp_path / "installed/ops", tmp_path / "other/ops")

    result = run({"job.py": JOB, "ops/deploy.py": ""})

    assert (result.stdout, result.stderr) == ("[0, 1, 2]\n", "")
