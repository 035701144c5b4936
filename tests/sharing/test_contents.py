"""How a Model holds its bytes, and hands them on."""

import dataclasses
import hashlib
import os
import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import inference_engine as ie
from inference_engine._util.contents import Mapped
from inference_engine.models.files import hold_descriptor, hold_file
from inference_engine.runner import Model

LARGE = np.random.default_rng(0).bytes(2 << 20)


@pytest.fixture
def model(tmp_path, cache):
    (tmp_path / "m.bin").write_bytes(LARGE)
    return Model(
        format="bin",
        data=hold_file(str(tmp_path / "m.bin")),
        paths=("m.bin", "m.so"),
        companions=(b"library",),
        external={"w/small": b"weights", "large": LARGE[::-1]},
    )


def test_only_asking_for_data_makes_a_copy(model):
    tracemalloc.start()
    renamed = dataclasses.replace(model, paths=("other", "other.so"))
    assert renamed.buffer.readonly and len(renamed.buffer) == len(LARGE) and renamed.digest
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(LARGE) // 4
    assert type(renamed.data) is bytes and renamed.data == LARGE and renamed.data is renamed.data


@pytest.mark.parametrize("data", [b"", b"new"])
def test_replacing_data_changes_the_digest_and_keeps_the_rest(model, data):
    changed = dataclasses.replace(model, data=data)
    assert (changed.data, changed.companions, changed.mapped_path) == (data, (b"library",), None)
    assert changed.digest != model.digest
    alone = dataclasses.replace(changed, companions=(), external={})
    assert alone.digest == hashlib.sha256(data).hexdigest()


def test_it_is_pickled_by_value(model):
    with model.shared():
        copy = pickle.loads(pickle.dumps(model))
    assert copy == model and hash(copy) == hash(model) and copy.data == LARGE


@pytest.mark.parametrize("copy", [False, True])
def test_files_are_links_unless_a_copy_is_asked_for(model, copy):
    with model.as_files(copy=copy) as (first, second):
        folder = Path(first).parent
        assert os.path.islink(first) != copy
        found = [Path(path).read_bytes() for path in (first, second, folder / "w/small")]
    assert found == [LARGE, b"library", b"weights"] and not folder.exists()


@pytest.mark.parametrize("name", ["../out", "/out"])
def test_no_file_is_put_outside_the_folder(name):
    model = Model(format="onnx", external={name: b"x"})
    with pytest.raises(ie.ModelError, match="outside its folder"), model.as_files():
        pass


@pytest.mark.parametrize("hold", [None, hold_descriptor])
def test_every_receiver_maps_the_same_files(model, hold):
    def inodes():
        with model.shared() as (fields, descriptors):
            received = Model.from_shared(fields, descriptors, hold)
        assert received == model
        large = received.contents[0], received.external["large"]
        return [os.fstat(each.descriptor).st_ino for each in large]

    assert inodes() == inodes()


def test_a_senders_digest_is_not_believed_where_it_is_not_trusted(model):
    with model.shared() as (fields, descriptors):
        fields["layout"][0] = ["0" * 64]
        assert Model.from_shared(fields, descriptors, hold_descriptor).digest == model.digest


def test_an_open_file_may_be_truncated_afterwards_and_a_pipe_is_refused(tmp_path, cache):
    with open(tmp_path / "m", "w+b", buffering=0) as file:
        file.write(LARGE)
        held = hold_descriptor(file.fileno())
        file.truncate(0)
    assert isinstance(held, Mapped) and held[:] == LARGE
    ends = os.pipe()
    with pytest.raises(ie.ModelError, match="not a regular file"):
        hold_descriptor(ends[0])
    for end in ends:
        os.close(end)
