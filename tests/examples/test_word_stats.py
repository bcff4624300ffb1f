import gzip
import os
import random
import re
import shutil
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


def test_marks_and_joiners_stay_in_their_words(tmp_path):
    words = [
        "हिन्दी",  # Spacing and nonspacing marks.
        "می\u200cخواهم",  # A non-joiner.  # noqa: RUF001
        "ශ්\u200dරී",  # A joiner.
        "cafe\u0301",
        "a\u20dd",  # An enclosing mark.
        "\U00011013\U00011038",  # Brahmi, beyond the basic plane.
        "plain_1",
    ]
    emoji = "\N{HEAVY BLACK HEART}\ufe0f\u200d\N{FIRE}"  # Its mark and its joiner are no word.
    (tmp_path / "text").write_text(f"{'। '.join(words)} {emoji}-PLAIN_1\n", "utf-8")
    found = {row[0]: int(row[1]) for row in table(run(tmp_path / "text"))[2:]}
    assert found == dict.fromkeys(words, 1) | {"plain_1": 2}


def test_every_ascii_character_splits_as_it_does_in_other_text(tmp_path):
    text = "".join(f"a{chr(code)}b " for code in range(1, 128))
    (tmp_path / "ascii").write_text(text, newline="")
    (tmp_path / "other").write_text(text + "\N{EM DASH}", "utf-8", newline="")
    assert table(run(tmp_path / "ascii")) == table(run(tmp_path / "other"))


def unchanging_corpus(folder):
    """Files with fixed sizes and times, as the stored checkpoint needs."""
    for number in range(12):
        lines = [
            f"w{(n * n + number) % 23} file{number} w{n // 1500}\n" for n in range(700 * number)
        ]
        (path := folder / f"{number}.txt").write_bytes("".join(lines).encode())
        os.utime(path, (1e9, 1e9))


def test_a_checkpoint_of_the_first_release_resumes(tmp_path, monkeypatch):
    """That release saved it after five batches of `word_stats.py '*.txt'`, with a progress bar."""
    unchanging_corpus(tmp_path)
    monkeypatch.chdir(tmp_path)
    expected = table(run("*.txt"))
    shutil.copy(Path(__file__).with_name("word_stats.checkpoint"), "saved")
    # These lines have been counted, so only a run that started afresh would miss them.
    Path("1.txt").write_text("")

    assert table(run("*.txt", "--checkpoint", "saved")) == expected
    assert table(run("*.txt", "--checkpoint", "saved")) == expected
