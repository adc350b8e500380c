import os

import pytest

from countihc.errors import InputError
from countihc.io.files import cache_by_directory_state, read_json, write_atomically


def test_cache_invalidation_same_size_and_mtime(tmp_path):
    read_cached = cache_by_directory_state(lambda directory: [(directory / "a").read_text()])
    for text in ("old", "new"):
        (tmp_path / "b").write_text(text)
        os.utime(tmp_path / "b", (1e9, 1e9))
        (tmp_path / "b").replace(tmp_path / "a")
        assert read_cached(tmp_path) == [text]
        assert read_cached(tmp_path) is read_cached(tmp_path)


def test_atomic_write_failure(tmp_path):
    (tmp_path / "a").write_text("old")
    with pytest.raises(OSError, match="full"), write_atomically(tmp_path / "a") as temporary_path:
        temporary_path.write_text("ne")
        raise OSError("full")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a": "old"}


def test_read_json_newer_format(tmp_path):
    (tmp_path / "a.json").write_text('{"format_version": 2}')
    with pytest.raises(InputError, match="format version 2"):
        read_json(tmp_path / "a.json")
