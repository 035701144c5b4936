import os

import pytest

import inference_engine as ie
from inference_engine.inputs.samples import samples


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def test_paths_come_sorted(tmp_path):
    names = ["B.png", "a-1.png", "a.png", "a/b/c.npy", "a/z.png", "a0.png", "é.raw", "\udcff.png"]
    touch(tmp_path, *reversed(names))
    assert list(samples(tmp_path)) == names == sorted(names)


def test_hidden_files_litter_notes_and_pipes_are_left_out(tmp_path):
    touch(tmp_path, ".DS_Store", ".git/x.png", "__MACOSX/a.png", "Thumbs.db", "a.png~", "a.TXT")
    touch(tmp_path, "rows.jsonl", "README", "a.png", "no_extension", "v1.json/b.png")
    os.mkfifo(tmp_path / "pipe.raw")
    assert list(samples(tmp_path)) == ["a.png", "no_extension", "v1.json/b.png"]


def test_links_are_followed_but_not_in_a_circle_and_broken_ones_are_reported(tmp_path):
    touch(tmp_path, "elsewhere/a.png", "set/b.png")
    links = {"more": "../elsewhere", "again": ".", "gone.png": "nowhere", "self.png": "self.png"}
    for name, target in links.items():
        (tmp_path / "set" / name).symlink_to(target)
    assert list(samples(tmp_path / "set")) == ["b.png", "gone.png", "more/a.png", "self.png"]


def test_a_folder_that_cannot_be_listed_is_reported_in_its_place(tmp_path):
    touch(tmp_path, "a.png", "c.png")
    (tmp_path / "b").mkdir()
    found = samples(tmp_path)
    assert next(found) == "a.png"
    (tmp_path / "b").rmdir()
    assert list(found) == ["b/", "c.png"]


def test_a_missing_folder_is_refused_at_the_call(tmp_path):
    with pytest.raises(ie.InputError, match="nowhere cannot be read as a folder"):
        samples(tmp_path / "nowhere")
