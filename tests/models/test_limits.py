"""Small files that would take gigabytes or minutes, read by a process that has neither."""

import zipfile

import numpy as np
import pytest

from tests.models.handmade import flatbuffer
from tests.support import python, shared

CAPPED = """
import resource, sys
from tests.support import described
import inference_engine as ie
from inference_engine.inputs.files import read_inputs
from inference_engine.models.reader import read_source

size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (size + (100 << 20),) * 2)
seconds = int(sum(resource.getrusage(resource.RUSAGE_SELF)[:2])) + 1 + len(sys.argv)
resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
for path in sys.argv[1:]:
    try:
        if path.endswith(".npz"):
            read_inputs([path], described(ie.TensorSpec("x", (1, 4), "float32")))
        else:
            read_source(path)
    except ie.InferenceEngineError as error:
        print(error)
"""


def refusals(*paths):
    result = python(CAPPED, *paths)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


def test_parts_that_are_listed_again_and_again_are_refused(tmp_path):
    many, zeros, text = 4000, np.zeros(50_000, np.int32), "n" * 200_000
    plain = {0: [{}]}
    models = [
        {2: [{0: [{}] * many}] * many},
        {1: [{}], 2: [{3: [{}] * many}] * many},
        {2: [{0: [{}] * many}] * many, 4: [{0: np.zeros(20 << 20, np.uint8)}]},
        {2: [{0: [{3: text}] * many}]},
        {2: [{0: [{4: {2: zeros}}] * many}]},
        {2: [{0: [{6: {2: [{}] * many}}] * many}]},
        {1: [{}], 2: [{0: [{}], 3: [{1: zeros}] * many}]},
        {2: [{0: [{}], 1: zeros}] * many},
        {1: [{1: text}] * many, 2: [plain]},
        {2: [plain], 4: [{0: zeros.view(np.uint8)}] * many},
        {2: [plain], 7: [{0: [{}] * many}] * many},
        {2: [{0: [{}], 1: zeros}], 7: [{}] * many},
    ]
    paths = [tmp_path / f"{number}.tflite" for number in range(len(models))]
    for path, model in zip(paths, models, strict=True):
        path.write_bytes(flatbuffer(model, b"TFL3"))
    assert ["lists more parts" in line for line in refusals(*paths)] == [True] * len(models)


def test_a_shape_of_endless_axes_is_refused(tmp_path):
    shape = np.full(250_000, 2**31 - 1, np.int32)
    (tmp_path / "m.tflite").write_bytes(flatbuffer({2: [{0: [{0: shape}]}]}, b"TFL3"))
    assert "more than 64 axes" in refusals(tmp_path / "m.tflite")[0]


def test_the_field_case():
    assert "lists more parts" in refusals(shared("cases/field/repeated-tables/model.tflite"))[0]


@pytest.mark.slow
def test_a_gigabyte_of_the_wrong_shape_is_not_unpacked(tmp_path):
    header = {"descr": "<f4", "fortran_order": False, "shape": (1, 1 << 28)}
    archive = zipfile.ZipFile(tmp_path / "x.npz", "w", zipfile.ZIP_DEFLATED, compresslevel=1)
    with archive, archive.open("x.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, header)
        member.writelines([bytes(1 << 20)] * 1024)
    assert "needs float32[1,4], got float32[1,268435456]" in refusals(tmp_path / "x.npz")[0]
