"""The example, and those blocks of the manual that need Ray."""

import ast
import re
from pathlib import Path

from examples import scale_out
from pipeline import Dataset


async def test_both_executors_count_the_same_calls(cluster, tmp_path, capsys):
    (tmp_path / "a.py").write_text("print(len(x), x.split())\nprint()\n")
    (tmp_path / "b.py").write_text("print(len(y))\n")
    (tmp_path / "broken.py").write_text("print(\n")
    paths = Dataset.list_files(str(tmp_path / "*.py"))

    report = await scale_out.on_processes(paths)

    assert report.split() == ["print", "3", "len", "2", "split", "1"]
    assert await scale_out.on_ray(paths, cluster) == report
    assert capsys.readouterr().err.count("broken.py") == 2


async def test_the_manual_on_ray(free_cpus):
    page = (Path(__file__).parents[2] / "docs" / "executors.md").read_text()
    [block] = re.findall(r"^```py\n(.*?)^```", page, re.DOTALL | re.MULTILINE)

    code = compile(block, "executors.md", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)

    await eval(code, {})
