import subprocess
import sys
from datetime import date
from pathlib import Path

import pyarrow.parquet as pq

SCRIPT = Path(__file__).parents[2] / "examples" / "csv_to_parquet.py"


def run(folder, *args):
    command = [sys.executable, "-W", "error", SCRIPT, folder, folder / "out", *args]
    return subprocess.run(command, capture_output=True, text=True)


def test_unlike_files_become_one_table(tmp_path):
    (tmp_path / "a.csv").write_text("day,price,note\n2024-03-05,NA,x\n2024-03-06,,y\n")
    (tmp_path / "b.CSV").write_text("Sales in April\n\nPrice;Day\n2.5;1 Apr 2024\n")
    result = run(tmp_path, "--column=day:date", "--column=price:float", "--rows-per-file=2")

    assert result.stdout.startswith("3 rows"), result.stderr
    assert len(list(tmp_path.glob("out/*"))) == 2
    assert pq.read_table(tmp_path / "out").to_pydict() == {
        "day": [date(2024, 3, 5), date(2024, 3, 6), date(2024, 4, 1)],
        "price": [None, None, 2.5],
    }


def test_a_bad_cell_is_named_and_leaves_no_file(tmp_path):
    (tmp_path / "a.csv").write_text("n\n" + "1\n" * 100 + "one\n")
    result = run(tmp_path, "--column=n:int")
    assert result.returncode == 1
    assert "a.csv, line 102: 'one' in the column 'n'" in result.stderr
    assert not list(tmp_path.glob("out/*"))
