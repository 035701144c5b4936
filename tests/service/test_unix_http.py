"""HTTP on a Unix socket, as the C example calls it: pictures, raw frames and thresholds."""

import contextlib
import json
import os
import shutil
import stat
import subprocess

import numpy as np
import pytest
from PIL import Image

import inference_engine as ie
from inference_engine import vision
from inference_engine.pictures.frames import COLORS
from tests.service.helpers import Service
from tests.support import ROOT, missing

DETECTOR = ROOT / "examples" / "digits_detector"


@pytest.fixture(scope="module")
def daemon():
    with contextlib.closing(Service(http="unix:http", request_log="requests")) as service:
        for name in ("detector.tflite", "detector.yaml"):
            shutil.copy(DETECTOR / name, service.models)
        yield service.start()


@pytest.fixture(scope="module")
def predict(daemon):
    program, source = daemon.home / "predict", ROOT / "examples" / "c" / "predict.c"
    if not shutil.which("cc") or not shutil.which("curl-config"):
        missing("there is no C compiler, or no libcurl4-openssl-dev")
    subprocess.run(["cc", "-Wall", "-Werror", "-o", program, source, "-lcurl"], check=True)

    def run(data, *query):
        (picture := daemon.home / "picture").write_bytes(data)
        command = [program, daemon.home / "http", "detector", picture, *query]
        result = subprocess.run(command, capture_output=True)
        return result.returncode, json.loads(result.stdout)

    return run


@pytest.fixture(scope="module")
def session():
    with ie.load(DETECTOR / "detector.yaml") as session:
        yield session


def test_the_c_client_gets_what_python_gets(daemon, predict, session):
    code, found = predict((DETECTOR / "board.png").read_bytes())
    assert (code, found.pop("digest"), "seven" in found["labels"]) == (0, session.digest, True)
    assert found.pop("revision") == daemon.status()["served"]["detector"]["revision"]
    assert found == vision.Predictor(session)(DETECTOR / "board.png").to_dict()
    assert stat.S_IMODE((daemon.home / "http").stat().st_mode) == 0o660
    client = json.loads((daemon.home / "requests").read_text().splitlines()[-1])["client"]
    assert (client["name"], client["uid"]) == ("predict", os.getuid())


@pytest.mark.parametrize("color", COLORS)
def test_a_raw_frame_in_each_colour(predict, session, color):
    grey = np.asarray(Image.open(DETECTOR / "board.png").convert("L"))
    height, width = grey.shape
    luma, neutral = (16 + grey * (219 / 255)).round().astype(np.uint8), np.full_like(grey, 128)
    if color == "grey":
        frame = grey
    elif color == "yuyv":
        frame = np.dstack([luma, neutral])
    elif color in ("nv12", "nv21", "i420"):
        frame = np.vstack([luma, neutral[: height // 2]])
    else:
        frame = np.dstack([grey, grey, grey, np.full_like(grey, 255)])[..., : len(color)]
    wanted = vision.Predictor(session)(frame, color).to_dict()
    code, found = predict(frame.tobytes(), f"size={width}x{height}&color={color}")
    assert (code, len(found["labels"])) == (0, 5)
    assert found.items() >= wanted.items()


def test_a_threshold_holds_for_that_request_alone(predict, session):
    picture = (DETECTOR / "board.png").read_bytes()
    wanted = vision.Predictor(session, threshold=0.001)(picture).to_dict()
    assert predict(picture, "threshold=0.001")[1]["scores"] == wanted["scores"]
    assert len(predict(picture)[1]["scores"]) == 5 < len(wanted["scores"])


@pytest.mark.parametrize(
    ("query", "words"),
    [
        ("size=4x4&color=rgb", "has 48 bytes, but the body has 24"),
        ("size=4x4", "?size=640x480&color=nv12"),
        ("color=nv12", "?size=640x480&color=nv12"),
        ("size=0x4&color=rgb", "?size=640x480&color=nv12"),
        ("size=8x3&color=nv12", "must be even"),
        ("size=4x4&color=nv13", "nv12"),
        ("threshold=high", "from 0 to 1"),
        ("threshold=50", "from 0 to 1"),
        ("treshold=0.5", "size, color and threshold"),
    ],
)
def test_a_wrong_query_is_refused_with_its_cause(predict, query, words):
    code, reply = predict(bytes(24), query)
    assert (code, words in reply["error"]) == (1, True), reply
