"""The cache's copies of large models, and the digests that it remembers."""

import hashlib
import io
import os
import resource
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import inference_engine as ie
from inference_engine._util.files import locked_directory
from inference_engine.cache import Cache
from inference_engine.cache import entries as store
from inference_engine.cache import stamps as digests
from inference_engine.models import files
from inference_engine.models.files import derived, peek_file
from inference_engine.runner import Model
from inference_engine.testing import GraphBuilder
from tests.support import DIGITS, cli, python, require

SIZE = 2 << 20


def hold_file(path, cache=None):
    """As for a runtime that maps it."""
    return files.hold_file(path, lambda head: (Cache.at(cache), True))


def copies(cache):
    return [path for path in cache.glob("models/*/*-*") if not path.parent.name.startswith(".")]


def table_model(path, mib=16, first=0):
    graph = GraphBuilder()
    table = graph.constant(np.arange(first, first + (mib << 18), dtype=np.float32))
    return graph.save(path, [graph.op("GATHER", [table, graph.input("i", [1], "int32")], [1])])


@pytest.fixture
def write(tmp_path, cache, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", None)
    monkeypatch.setattr(files, "WORTH_CACHING", SIZE)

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
    return sorted(path.read_bytes()[:1].decode() for path in copies(cache))


def inode(held):
    return os.fstat(held.descriptor).st_ino


@pytest.mark.parametrize("isolation", ["none", "process"])
@pytest.mark.parametrize("room", ["4096", "0"])
def test_nothing_done_to_the_files_reaches_a_session(tmp_path, cache, monkeypatch, isolation, room):
    monkeypatch.setenv("INFERENCE_ENGINE_CACHE_MIB", room)
    path = table_model(tmp_path / "m.tflite")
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


@pytest.mark.parametrize("part", ["models/*/*-*", "models/*/*.json", "digests/*"])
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
    draft = cache / "models" / f".draft-{SIZE}-{hashlib.sha256(b'a' * SIZE).hexdigest()}@0"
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
    assert inode(hold_file(path, image)) == copies(image)[0].stat().st_ino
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
    assert all(path.exists() for path in own) and kept(cache) == ["b"]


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
    path, letters, real = write("a"), list("bcdefghij"[:rewrites]), files.chunks

    def disturbed(*arguments):
        first, *_ = real(*arguments)
        if letters:
            write("a", letters.pop(0))
            os.utime(path, (0, len(letters)))
        return [first, *list(real(*arguments))[1:]]

    monkeypatch.setattr(store, "chunks", disturbed)
    monkeypatch.setattr(files, "chunks", disturbed)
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
    model = Model(format="x", data=hold_file(path), origins=[(path, os.stat(path).st_ctime_ns)])
    first, second = (derived(model, "b", lambda: made.append(1) or b"b" * SIZE) for _ in "12")
    assert made == [1] and inode(first) == inode(second) and first[:1] == b"b"
    assert derived(Model(format="x", data=peek_file(path)), "b", lambda: b"unshared") == b"unshared"


def test_what_is_no_model_is_refused_without_a_copy(write, cache):
    with pytest.raises(ie.ModelError, match="not a model in a known format"):
        ie.load(write("a"))
    assert not copies(cache)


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


def test_only_a_large_model_that_its_runtime_maps_is_copied(tmp_path, cache):
    require("one")
    ie.load(table_model(tmp_path / "small.tflite", 15)).close()
    ie.load(large := table_model(tmp_path / "large.tflite"), "one", verify="no").close()
    assert not copies(cache)
    ie.load(large).close()
    assert [copy.read_bytes() == Path(large).read_bytes() for copy in copies(cache)] == [True]


def test_an_entry_is_no_more_readable_than_its_source_and_goes_with_it(write, cache, tmp_path):
    (tmp_path / "own").mkdir(0o755)
    path = shutil.move(write("a"), tmp_path / "own")

    def modes():
        return [(c.parent.stat().st_mode & 0o77, c.stat().st_mode & 0o77) for c in copies(cache)]

    hold_file(path)
    assert modes() == [(0o55, 0o44)]
    (tmp_path / "own").chmod(0o700)
    Cache.at().prune()
    assert modes() == []
    hold_file(path)
    assert modes() == [(0, 0)]
    Path(path).write_bytes(b"b" * SIZE)
    hold_file(path)
    assert kept(cache) == ["b"]
    os.remove(path)
    ie.load(DIGITS / "digits.tflite").close()
    assert kept(cache) == []


def test_a_cache_that_is_built_into_an_image_keeps_its_entries(write, tmp_path, hashed):
    (build := tmp_path / "build").mkdir()
    for name in "ab":
        hold_file(shutil.move(write(name), build), build / "cache")
    board = shutil.copytree(build, tmp_path / "board")
    shutil.rmtree(build)
    hashed.clear()
    assert inode(hold_file(board / "a", board / "cache")) in {
        c.stat().st_ino for c in copies(board / "cache")
    }
    Cache.at(board / "cache").prune()
    assert kept(board / "cache") == ["a", "b"]


def test_the_limit_holds_when_loads_come_at_once(write, cache, monkeypatch):
    monkeypatch.setenv("INFERENCE_ENGINE_CACHE_MIB", "5")
    paths = [write(name) for name in "abcde"]
    with ThreadPoolExecutor(5) as threads:
        held = list(threads.map(hold_file, paths))
    assert [each[:1] for each in held] == [b"a", b"b", b"c", b"d", b"e"]
    assert len(copies(cache)) == 2


def test_every_command_uses_the_cache_that_was_named(tmp_path, cache, ini):
    model, named = table_model(tmp_path / "m.tflite"), tmp_path / "named"
    (tmp_path / "samples").mkdir()
    np.save(tmp_path / "samples" / "0.npy", np.int32([5]))
    for section in ("DEFAULT", "TFLITE", "model m.tflite"):
        config = ini(f"[{section}]\ncache = named")
        ie.run_folder(model, tmp_path / "samples", io.StringIO(), config=config)
        assert len(copies(named)) == 1
        shutil.rmtree(named)
    cli("run", model, "-s", f"cache={named}")
    assert str(model) in cli("cache", "-s", f"cache={named}").stdout
    assert "0 entries" in cli("cache", "--clear", "-s", f"cache={named}").stdout
    with pytest.raises(ie.ConfigError, match="is not a directory"):
        ie.load(model, cache="no")
    assert not cache.exists() and not copies(named)


@pytest.mark.slow
def test_neither_a_reflash_nor_a_damaged_medium_changes_an_answer(tmp_path):
    if os.geteuid() or not os.path.exists("/dev/loop-control") or not shutil.which("mkfs.ext4"):
        pytest.skip("needs root, loop devices and mkfs.ext4")
    (mount := tmp_path / "mount").mkdir()

    def image(name, folder):
        command = ["mkfs.ext4", "-q", "-d", folder, tmp_path / name, "64M"]
        subprocess.run(command, check=True, env=os.environ | {"E2FSPROGS_FAKE_TIME": "1"})
        return tmp_path / name

    def answer(medium, model, cache):
        script = 'mount -o loop "$1" "$2" || exit 77; shift 2; "$@"'
        code = "import sys, inference_engine as ie; m, c = sys.argv[1:]; "
        code += "print(ie.load(m, cache=c).run([300_000])[0][0])"
        arguments = [medium, mount, sys.executable, "-c", code, model, cache]
        done = subprocess.run(
            ["unshare", "-m", "sh", "-c", script, "sh", *arguments], capture_output=True
        )
        if done.returncode == 77 or done.stderr.startswith(b"unshare"):
            pytest.skip("cannot mount here")
        return float(done.stdout)

    (tree := tmp_path / "tree").mkdir()
    model = table_model(tree / "m.tflite")
    flash, right, other = image("flash", tree), np.float32(300_000), np.float32(300_001)
    assert answer(flash, mount / "m.tflite", tmp_path / "elsewhere") == right
    flash.write_bytes(
        flash.read_bytes().replace(right.tobytes() + other.tobytes(), other.tobytes() * 2)
    )
    assert answer(flash, mount / "m.tflite", tmp_path / "elsewhere") == other

    medium = image("medium", mount)
    assert answer(medium, model, mount / "cache") == right
    data = medium.read_bytes()
    assert right.tobytes() + other.tobytes() in data
    medium.write_bytes(data.replace(right.tobytes() + other.tobytes(), other.tobytes() * 2))
    assert answer(medium, model, mount / "cache") == right


def test_files_for_a_runtime_are_links_unless_copies_are_asked_for(write):
    model = Model(format="tflite", data=hold_file(write("a")))
    with model.as_files() as (link,), model.as_files(copy=True) as (copy,):
        assert (os.path.islink(link), os.path.islink(copy)) == (True, False)
