"""The cache's copies of large models, and the digests that it remembers."""

import hashlib
import os
import resource
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import inference_engine as ie
from inference_engine._util import digests, store
from inference_engine._util.files import locked_directory
from inference_engine.models.files import derived, hold_file, peek_file
from inference_engine.runner import Model
from inference_engine.testing import GraphBuilder
from tests.support import python, require

SIZE = 2 << 20


@pytest.fixture
def write(tmp_path, cache, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", None)

    def write(name, fill=None):
        (tmp_path / name).write_bytes((fill or name).encode() * SIZE)
        return str(tmp_path / name)

    return write


@pytest.fixture
def hashed(monkeypatch):
    """Grows with every SHA-256 that is begun."""
    calls, real = [], hashlib.sha256
    monkeypatch.setattr(hashlib, "sha256", lambda *data: calls.append(1) or real(*data))
    return calls


def kept(cache):
    return sorted(path.read_bytes()[:1].decode() for path in cache.glob("models/*/*"))


def inode(held):
    return os.fstat(held.descriptor).st_ino


@pytest.mark.parametrize("isolation", ["none", "process"])
@pytest.mark.parametrize("room", ["4096", "0"])
def test_nothing_done_to_the_files_reaches_a_session(tmp_path, cache, monkeypatch, isolation, room):
    monkeypatch.setenv("INFERENCE_ENGINE_CACHE_MIB", room)
    g = GraphBuilder()
    table = g.constant(np.arange(1 << 20, dtype=np.float32))
    path = g.save(tmp_path / "m.tflite", [g.op("GATHER", [table, g.input("i", [1], "int32")], [1])])
    code = """if True:
        import os, shutil, sys, inference_engine as ie
        path, isolation, cache = sys.argv[1:]
        with ie.load(path, isolation=isolation) as session:
            with open(path, "r+b") as file:
                file.write(bytes(4 << 20))
            print(session.run([300_000])[0][0])
            os.truncate(path, 0)
            shutil.rmtree(cache)
            print(session.run([900_000])[0][0])
    """
    assert python(code, path, isolation, cache).stdout.split() == ["300000.0", "900000.0"]


def test_an_unchanged_file_is_hashed_once_and_equal_files_share_a_copy(write, hashed):
    path = write("a")
    first, second = hold_file(path), hold_file(path)
    assert second.digest and len(hashed) == 1
    assert inode(first) == inode(second) == inode(hold_file(write("b", "a")))
    assert first.digest == hashlib.sha256(b"a" * SIZE).hexdigest()


def test_a_change_that_keeps_the_size_and_the_time_is_seen(write):
    path = write("a")
    for value in b"bcd":
        hold_file(path)
        before = os.stat(path)
        with open(path, "r+b") as file:
            os.pwrite(file.fileno(), bytes([value]), 70_001)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert hold_file(path)[70_001] == value


@pytest.mark.parametrize("part", ["models/*/*", "digests/*"])
@pytest.mark.parametrize("damage", [b"", b"z" * 99, b"z" * SIZE, None], ids=list("0123"))
def test_damage_to_the_cache_costs_only_time(write, cache, part, damage):
    path = write("a")
    hold_file(path)
    for file in list(cache.glob(part)):
        file.unlink()
        os.mkfifo(file) if damage is None else file.write_bytes(damage)
    assert hold_file(path)[:] == b"a" * SIZE
    assert kept(cache) == ["a"]


def test_the_least_recently_used_goes_unless_it_is_in_use(write, cache, monkeypatch):
    monkeypatch.setenv("INFERENCE_ENGINE_CACHE_MIB", "7")
    in_use = hold_file(write("a"))
    for name in "bcbd":
        hold_file(write(name))
    assert kept(cache) == ["a", "b", "d"]
    held = [hold_file(write(name)) for name in "bde"]
    assert kept(cache) == ["a", "b", "d"]
    assert (in_use[:1], held[2][:]) == (b"a", b"e" * SIZE)


def test_a_limit_that_is_no_number_is_named(write, monkeypatch):
    monkeypatch.setenv("INFERENCE_ENGINE_CACHE_MIB", "4 GB")
    with pytest.raises(ie.ConfigError, match='INFERENCE_ENGINE_CACHE_MIB is "4 GB"'):
        hold_file(write("a"))


def test_a_draft_is_removed_once_its_writer_is_gone_and_not_long_waited_for(
    write, cache, monkeypatch
):
    monkeypatch.setattr(store, "_PATIENCE", 0.05)
    draft = cache / "models" / f".draft-{SIZE}--0"
    draft.mkdir(parents=True)
    (draft / "new").write_bytes(b"half")
    with locked_directory(str(draft)):
        assert hold_file(write("a"))[:1] == b"a" and draft.exists()
    hold_file(write("b"))
    assert not draft.exists()


def test_loads_at_once_end_with_one_copy(write, cache):
    with ThreadPoolExecutor(4) as threads:
        held = list(threads.map(hold_file, [write("a")] * 4))
    assert len(set(map(inode, held))) == 1 and len(list(cache.glob("models/*"))) == 1


@pytest.mark.parametrize("temporary", [".", "a"], ids=["with TMPDIR", "without"])
def test_a_read_only_cache_from_another_machine_serves_and_is_checked_once(
    write, cache, hashed, tmp_path, monkeypatch, temporary
):
    monkeypatch.setenv("TMPDIR", str(tmp_path / temporary))
    monkeypatch.setattr(digests, "_MEMORY", str(tmp_path / "shm"))
    hold_file(write("a"))
    image = shutil.copytree(cache, cache.with_name("image"))
    shutil.rmtree(image / "digests")
    (image / "digests").write_text("Not even root can write below a file.")
    path = write("b", "a")
    assert inode(hold_file(path, image)) == next(image.glob("models/*/*")).stat().st_ino
    hashed.clear()
    assert hold_file(path, image).digest and not hashed


def test_a_private_model_stays_private(write, cache, monkeypatch):
    os.chmod(private := write("a"), 0o640)
    os.chmod(public := write("b"), 0o644)
    modes = [
        os.fstat(held.descriptor).st_mode & 0o777 for held in map(hold_file, (private, public))
    ]
    assert modes == [0o400, 0o444]
    monkeypatch.delenv("INFERENCE_ENGINE_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
    held = hold_file(public)
    assert os.fstat(held.descriptor).st_mode & 0o777 == 0o400


@pytest.mark.parametrize(
    ("mount", "in_place"),
    [("squashfs /dev/x ro", True), ("ext4 /dev/x rw,relatime", False), ("nfs4 a:/b ro", False)],
)
def test_only_a_file_that_nobody_can_write_is_mapped_in_place(write, monkeypatch, mount, in_place):
    path, text, real = write("a"), digests._text, os.fstatvfs
    device = os.stat(path).st_dev
    line = f"30 1 {os.major(device)}:{os.minor(device)} / /models ro shared:1 - {mount}"
    monkeypatch.setattr(digests, "_text", lambda p: line if p.endswith("mountinfo") else text(p))
    monkeypatch.setattr(os, "fstatvfs", lambda d: os.statvfs_result((*real(d)[:8], 1, 255)))
    held = hold_file(path)
    assert (inode(held) == os.stat(path).st_ino) == in_place
    assert held.digest == hashlib.sha256(Path(path).read_bytes()).hexdigest()


def test_a_look_at_a_model_neither_hashes_nor_copies_it(write, cache, hashed):
    assert peek_file(write("a"))[:2] == b"aa"
    assert not hashed and not cache.exists()


def test_the_users_own_files_in_the_caches_directory_are_never_dropped(write, cache, monkeypatch):
    monkeypatch.setenv("INFERENCE_ENGINE_CACHE_MIB", "3")
    monkeypatch.setattr(digests, "_MOST_NOTES", 2)
    own = [cache / name for name in ("models/resnet/m", "weights/1-2/m", "digests/a", "digests/b")]
    for path in own:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"u" * SIZE)
    for name in "ab":
        hold_file(write(name))
    assert all(path.exists() for path in own) and kept(cache) == ["b", "u"]


def test_a_second_write_through_a_mapping_is_seen(write):
    path = write("a")
    if subprocess.check_output(["stat", "-f", "-c", "%T", path]).strip() == b"tmpfs":
        pytest.skip("tmpfs does not record when a mapping is written")
    mapped = np.memmap(path, "u1", "r+")
    for value in (1, 2):
        mapped[5000] = value
        assert hold_file(path)[5000] == value


@pytest.mark.parametrize("rewrites", [1, 9])
def test_a_file_that_is_rewritten_as_it_is_copied_gives_no_mixture(write, monkeypatch, rewrites):
    path, letters, real = write("a"), list("bcdefghij"[:rewrites]), store.chunks

    def disturbed(*arguments):
        first, *_ = real(*arguments)
        if letters:
            write("a", letters.pop(0))
            os.utime(path, (0, len(letters)))
        return [first, *list(real(*arguments))[1:]]

    monkeypatch.setattr(store, "chunks", disturbed)
    if rewrites == 1:
        assert hold_file(path)[:] == b"b" * SIZE
    else:
        with pytest.raises(ie.ModelError, match="is being written") as refusal:
            hold_file(path)
        assert refusal.value.transient


def test_a_model_may_be_larger_than_the_limit_on_writing_files(write):
    code = "import sys, inference_engine.models.files as f; print(len(f.hold_file(sys.argv[1])))"
    limit = (resource.RLIMIT_FSIZE, (4096, 4096))
    result = python(code, write("a"), preexec_fn=lambda: resource.setrlimit(*limit))
    assert result.stdout.split() == [str(SIZE)], result.stderr


def test_a_copy_that_may_no_longer_be_opened_is_not_given_by_path(write):
    model = Model(format="tflite", data=hold_file(write("a")))
    assert model.mapped_path
    os.fchmod(model.contents[0].descriptor, 0)
    user = os.geteuid()
    os.seteuid(user or 65534)  # As a server does after it has loaded its app.
    try:
        assert model.mapped_path is None
    finally:
        os.seteuid(user)


def test_a_rewrite_is_made_once_and_shared(write):
    path, made = write("a"), []
    copies = [derived(hold_file(path), "b", lambda: made.append(1) or b"b" * SIZE) for _ in "12"]
    assert made == [1] and inode(copies[0]) == inode(copies[1]) and copies[0][:1] == b"b"
    assert derived(peek_file(path), "b", lambda: b"unshared") == b"unshared"


def test_what_is_no_model_is_refused_without_a_copy(write, cache):
    with pytest.raises(ie.ModelError, match="not a model in a known format"):
        ie.load(write("a"))
    assert not cache.exists()


def test_a_digest_on_a_read_only_file_system_lasts_until_the_next_boot(write, monkeypatch, hashed):
    path, text = write("a"), digests._text
    monkeypatch.setattr(digests, "is_immutable", lambda descriptor: True)
    assert hold_file(path).digest == hold_file(path).digest and len(hashed) == 1
    monkeypatch.setattr(digests, "_text", lambda p: "next" if p.endswith("boot_id") else text(p))
    assert hold_file(path).digest and len(hashed) == 2


@pytest.mark.slow
def test_a_model_may_have_more_large_files_than_a_process_may_open(tmp_path, cache):
    require("onnxruntime")
    import onnx
    from onnx import helper, numpy_helper

    count, size = 200, 1 << 18
    weights = [numpy_helper.from_array(np.full(size, n, "f"), f"w{n}") for n in range(count)]
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [size]) for name in "xy")
    node = helper.make_node("Sum", ["x", *(w.name for w in weights)], ["y"])
    graph = helper.make_graph([node], "sum", [x], [y], weights)
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)])
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, all_tensors_to_one_file=False)
    code = """if True:
        import resource, sys, inference_engine as ie
        resource.setrlimit(resource.RLIMIT_NOFILE, (300, 300))
        with ie.load(sys.argv[1], isolation="process") as session:
            print(session.run([1.0] * (1 << 18))[0][-1])
    """
    result = python(code, tmp_path / "m.onnx")
    assert result.stdout.split() == [f"{sum(range(count)) + 1}.0"], result.stderr
