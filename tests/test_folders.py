"""A folder is written whole or not at all, and never over the user's files."""

from pathlib import Path

import pytest

from qatkit import QuantizationError
from qatkit.support import folders


def publish(tmp_path, path, **contents):
    (written := tmp_path / "scratch/new").mkdir(parents=True)
    for name, text in contents.items():
        (written / name).write_text(text)
    folders.publish(written, path)


def held(folder):
    return {path.name: path.read_text() for path in folder.iterdir() if path.name != folders.LISTING}


def test_a_folder_of_ours_is_replaced_whole_also_through_a_link(tmp_path):
    (out := tmp_path / "out").mkdir()
    publish(tmp_path, out, a="1", b="2")
    (tmp_path / "link").symlink_to(out)
    publish(tmp_path, tmp_path / "link", a="3")
    assert held(out) == {"a": "3"} and (tmp_path / "link").is_symlink()


def test_other_files_are_never_replaced_even_under_our_names(tmp_path):
    (theirs := tmp_path / "theirs").mkdir()
    (theirs / "a").write_text("theirs")
    with pytest.raises(QuantizationError, match="did not write, such as a"):
        publish(tmp_path, theirs, a="1")
    assert held(theirs) == {"a": "theirs"}


def test_what_is_no_place_for_a_folder(tmp_path, monkeypatch):
    publish(tmp_path, out := tmp_path / "out", a="1")
    (out / "notes").mkdir()
    (out / "notes/mine.txt").touch()
    monkeypatch.chdir(tmp_path)
    for path, said in (
        (out, "notes/mine.txt"),
        (out / "a", "is a file"),
        (".", "current folder"),
        ("x/y", "does not exist"),
    ):
        with pytest.raises(QuantizationError, match=said):
            folders.destination(path)


def test_a_failed_move_puts_the_old_folder_back(tmp_path, monkeypatch):
    publish(tmp_path, out := tmp_path / "out", a="1")
    rename = Path.rename

    def failing(path, to):
        if path.name == "new":
            raise PermissionError(13, "Permission denied")
        return rename(path, to)

    monkeypatch.setattr(Path, "rename", failing)
    with pytest.raises(QuantizationError, match="could not write"):
        publish(tmp_path, out, a="2")
    assert held(out) == {"a": "1"}
