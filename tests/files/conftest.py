import pytest

from ops.files import blocks


@pytest.fixture
def write(tmp_path):
    """Makes a file, and returns its path."""

    def write(content, name="data"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    return write


@pytest.fixture(params=[1, 7, None], ids=["bytewise", "small-blocks", "whole"])
def any_blocks(request, monkeypatch):
    """Runs a test with the edges of blocks everywhere, here and there, and nowhere."""
    if request.param:
        monkeypatch.setattr(blocks, "BLOCK_BYTES", request.param)
