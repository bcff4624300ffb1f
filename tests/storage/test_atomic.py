import errno
import inspect
import os
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest

from ops.storage.atomic import atomic_write

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX")


@pytest.fixture
def path(tmp_path):
    (tmp_path / "state").write_bytes(b"old")
    return tmp_path / "state"


def run_script(script, path):
    command = [sys.executable, "-c", inspect.cleandoc(script), path]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def test_the_file_changes_only_at_the_end(path):
    with atomic_write(path) as file:
        file.write(b"new")
        file.flush()
        assert path.read_bytes() == b"old"

    assert path.read_bytes() == b"new"
    assert os.listdir(path.parent) == ["state"]


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_exception_leaves_the_old_file_and_nothing_else(path, error):
    with pytest.raises(error), atomic_write(path):
        raise error

    assert path.read_bytes() == b"old"
    assert os.listdir(path.parent) == ["state"]


@posix
def test_running_out_of_space_leaves_the_old_file_and_nothing_else(path):
    script = """
        import resource, sys
        from ops.storage.atomic import atomic_write

        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        with atomic_write(sys.argv[1]) as file:
            file.write(bytes(200))
    """

    assert "File too large" in run_script(script, path).stderr
    assert path.read_bytes() == b"old"
    assert os.listdir(path.parent) == ["state"]


@posix
def test_the_drafts_of_killed_writers_do_not_pile_up(path):
    script = """
        import os, signal, sys
        from ops.storage.atomic import atomic_write

        with atomic_write(sys.argv[1]) as one, atomic_write(sys.argv[1]) as two:
            one.write(bytes(100_000))
            os.kill(os.getpid(), signal.SIGKILL)
    """
    for _ in range(2):
        assert run_script(script, path).returncode == -9
        assert path.read_bytes() == b"old"
        assert len(os.listdir(path.parent)) == 3

    with atomic_write(path) as file:
        file.write(b"new")

    assert path.read_bytes() == b"new"
    assert os.listdir(path.parent) == ["state"]


def test_writers_that_overlap_never_mix(path):
    def write(byte):
        for _ in range(25):
            with atomic_write(path) as file:
                for _ in range(3):
                    file.write(bytes([byte]) * 10_000)
            data = path.read_bytes()
            assert data == data[:1] * 30_000

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(4)))

    assert os.listdir(path.parent) == ["state"]


@posix
def test_a_link_and_the_permissions_are_kept(path):
    path.chmod(0o600)
    (link := path.with_name("link")).symlink_to(path)

    with atomic_write(link) as file:
        file.write(b"new")

    assert link.is_symlink()
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"new", 0o600)


def test_a_path_that_cannot_be_a_file_is_named(tmp_path):
    with (
        pytest.raises(FileNotFoundError, match=r"state'$"),
        atomic_write(tmp_path / "no" / "state"),
    ):
        pass
    with pytest.raises(IsADirectoryError, match=tmp_path.name), atomic_write(tmp_path):
        pass


@pytest.mark.parametrize("failing", ["folder", "file"])
def test_only_the_file_itself_has_to_be_synced(tmp_path, monkeypatch, failing):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode) == (failing == "folder"):
            raise OSError(errno.ENOTSUP, "Operation not supported")

    monkeypatch.setattr(os, "fsync", fsync)
    outcome = pytest.raises(OSError, match="supported") if failing == "file" else nullcontext()
    with outcome, atomic_write(tmp_path / "a") as file:
        file.write(b"a")
    assert os.listdir(tmp_path) == (["a"] if failing == "folder" else [])
