import gzip
import random
import re
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "examples" / "word_stats.py"


def run(*args):
    command = [sys.executable, "-W", "error", SCRIPT, *args]
    return subprocess.run(command, capture_output=True, encoding="utf-8")


def corpus(folder, files, lines):
    """Writes the files, and returns the report that a plain script gives for them, in words."""
    draw = random.Random(0)
    words = [f"{stem}{i}" for i in range(300) for stem in ("Größe", "w_", "W_")]
    counts, spread = Counter(), Counter()
    for number in range(files):
        known = draw.sample(words, 500)
        text = "".join(
            ", ".join(draw.choices(known, k=1 + number % 2)) + ".\n" for _ in range(number * lines)
        )
        pack, suffix = (gzip.compress, "txt.gz") if number % 2 else (bytes, "txt")
        (folder / f"{number}.{suffix}").write_bytes(pack(text.encode()))
        found = re.findall(r"\w+", text.lower())
        counts.update(found)
        spread.update(set(found))
    report = [f"{files} files, {counts.total()} words, {len(counts)} distinct"]
    report.append("word count files mean")
    for word in sorted(counts, key=lambda word: (-counts[word], word))[:20]:
        report.append(f"{word} {counts[word]} {spread[word]} {counts[word] / spread[word]:.2f}")
    return [line.split() for line in report]


def table(result):
    assert result.returncode == 0, result.stderr
    return [line.split() for line in result.stdout.splitlines()]


def test_it_agrees_with_a_counter(tmp_path):
    expected = corpus(tmp_path, files=7, lines=900)
    assert table(run(tmp_path / "*.txt", tmp_path / "*.gz")) == expected


def test_a_file_without_words(tmp_path):
    (tmp_path / "dots").write_text("...\n")
    assert run(tmp_path / "dots").stdout.startswith("1 files, 0 words, 0 distinct\n")


def test_it_says_what_is_wrong_with_a_file(tmp_path):
    path = tmp_path / "menu.txt"
    missing = run(path)
    path.write_bytes(b"tea\ncaf\xe9\n")
    undecodable = run(path)

    assert re.search(r"No file matches.*menu\.txt", missing.stderr)
    assert re.search(r"menu\.txt, line 2: cannot decode.*encoding", undecodable.stderr)
    for result in missing, undecodable:
        assert (result.returncode, result.stdout) == (1, "")
        assert "Traceback" not in result.stderr
    assert table(run(path, "--encoding", "cp1252"))[0][2] == "2"


def test_it_reads_the_standard_library_without_any_extra():
    hide = ["tqdm", "fsspec", "pyarrow", "google", "google_crc32c", "backports", "farmhash"]
    code = f"import runpy, sys; sys.modules.update(dict.fromkeys({hide}));"
    code += f"runpy.run_path({str(SCRIPT)!r}, run_name='__main__')"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stderr == ""
    assert table(result)[2][0] == "self"


def test_a_killed_run_resumes_to_the_same_report(tmp_path):
    expected = corpus(tmp_path, files=12, lines=2500)
    checkpoint = tmp_path / "checkpoint"
    args = [tmp_path / "*.txt*", "--checkpoint", checkpoint]
    with subprocess.Popen([sys.executable, SCRIPT, *args], stderr=subprocess.DEVNULL) as process:
        while not checkpoint.exists() and process.poll() is None:
            time.sleep(0.002)
        process.kill()
    midway = checkpoint.read_bytes()

    assert table(run(*args)) == expected
    assert checkpoint.read_bytes() != midway
    assert table(run(*args)) == expected
    assert "another pipeline" in run(tmp_path / "*.gz", "--checkpoint", checkpoint).stderr
