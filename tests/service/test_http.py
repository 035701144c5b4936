"""KServe v2, pictures and metrics, by tritonclient, curl and plain requests."""

import contextlib
import gzip
import hashlib
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest

import inference_engine as ie
from tests.service.helpers import (
    INFER,
    Service,
    X,
    all_binary,
    binary,
    pair_model,
    signatures_model,
    strings_model,
    tensor,
)
from tests.support import (
    DIGITS,
    ROOT,
    add_model,
    counter_model,
    eventually,
    missing,
    python,
    quantized_model,
    shared,
)

TOKEN = "0123456789abcdef0123"
ODD = b'/z"\xff\n.tflite'


@pytest.fixture(scope="module")
def daemon():
    service = Service(http=True, max_request_size="1 MiB", hosts="board.example")
    add_model(service.models / "add.tflite", (-1, 4))
    counter_model(service.models / "sum.tflite")
    quantized_model(service.models / "double.tflite")
    pair_model(service.models / "pair.onnx")
    signatures_model(service.models / "two.tflite")
    strings_model(service.models / "swap.tflite")
    for name in ("digits.tflite", "digits.yaml", "labels.txt"):
        shutil.copy(DIGITS / name, service.models)
    shutil.copy(add_model(service.home / "odd", amount=3), os.fsdecode(bytes(service.models) + ODD))
    (service.models / "broken.onnx").write_text("<html>")
    with contextlib.closing(service):
        yield service.start()


def curl(daemon, path, *arguments):
    if shutil.which("curl") is None:
        missing("there is no curl")
    url = f"http://127.0.0.1:{daemon.port}{path}"
    command = ["curl", "-sS", "--noproxy", "*", "--fail-with-body", *arguments, url]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def test_tritonclient(daemon):
    # In a process of its own, since it brings gevent.
    result = python(
        """
import ast, sys, numpy as np, tritonclient.http as triton
client = triton.InferenceServerClient(sys.argv[1])
assert client.is_server_live() and client.is_model_ready("add", "1")
assert not client.is_server_ready() and not client.is_model_ready("add", "2")
assert not client.is_model_ready("broken") and not client.is_model_ready("absent")
assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
assert client.get_model_metadata("add")["inputs"][0]["shape"] == [-1, 4]
config = client.get_model_config("add", "1")
assert (config["name"], config["max_batch_size"]) == ("add", 0)
assert config["input"] == [{"name": "x", "data_type": "TYPE_FP32", "dims": [-1, 4]}]
assert client.get_model_config("swap")["output"][0]["data_type"] == "TYPE_STRING"
metadata = client.get_model_config("digits")["parameters"]["metadata"]["string_value"]
assert ast.literal_eval(metadata)["names"][7] == "seven"
print([(m["name"], m["state"]) for m in client.get_model_repository_index()][:3])

def given(name, datatype, array, binary):
    return triton.InferInput(name, array.shape, datatype).set_data_from_numpy(array, binary)

x = np.arange(12, dtype=np.float32).reshape(3, 4)
words = np.array([b"one", "dé".encode()], object)
for binary_in in (True, False):
    for outputs in (None, [triton.InferRequestedOutput("y", binary_data=False)]):
        inputs = [given("x", "FP32", x, binary_in)]
        result = client.infer("add", inputs, "1", outputs=outputs, request_id="7")
        assert (result.as_numpy("y") == x + 2).all() and result.get_response()["id"] == "7"
    swapped = client.infer("swap", [given("words", "BYTES", words, binary_in)]).as_numpy("swapped")
    assert swapped.tolist() == words[::-1].tolist()
for rows, name in [(2, "a"), (2, "a"), (2, "a"), (2, "b"), (3, "b"), (3, "b"), (1, "")]:
    x = np.random.default_rng(rows).random((rows, 4), np.float32) + x.flat[0]
    result = client.infer("add", [given("x", "FP32", x, True)], request_id=name)
    assert (result.as_numpy("y") == x + 2).all() and result.get_response().get("id", "") == name
x = np.arange(12, dtype=np.float32).reshape(3, 4)
for step in range(3):
    pair = [given("b", "FP32", x[:1], True), given("a", "FP32", x[:1] + step, True)]
    assert client.infer("two", pair).as_numpy("difference").tolist() == [[step] * 4]
mixed = [given("b", "FP32", x[:1], True), given("a", "FP32", x[1:2], False)]
assert client.infer("two", mixed).as_numpy("difference").tolist() == [[4, 4, 4, 4]]
for how in ("gzip", "deflate"):
    result = client.infer("add", [given("x", "FP32", x, True)], request_compression_algorithm=how)
    assert (result.as_numpy("y") == x + 2).all()
try:
    client.infer("add", [given("x", "FP32", x.T, True)])
except triton.InferenceServerException as error:
    print(error)
""",
        f"127.0.0.1:{daemon.port}",
    )
    assert result.stdout.splitlines() == [
        "[('add', 'READY'), ('broken', 'UNAVAILABLE'), ('digits', 'READY')]",
        '[400] Input "x" needs the shape [-1, 4], got [4, 3].',
    ], result.stderr


def test_curl(daemon):
    digest = hashlib.sha256((daemon.models / "add.tflite").read_bytes()).hexdigest()
    body = json.dumps({"id": "a", "inputs": [tensor(data=[[1, 2.5, 3, 4]])]})
    assert curl(daemon, INFER, "-d", body) == {
        "model_name": "add",
        "id": "a",
        "parameters": {"digest": digest, "revision": hashlib.sha256(digest.encode()).hexdigest()},
        "outputs": [{"name": "y", "datatype": "FP32", "shape": [1, 4], "data": [3, 4.5, 5, 6]}],
    }
    waiting = ("-H", "Expect: 100-continue", "--expect100-timeout", "100", "-m", "60")
    assert curl(daemon, INFER, "-d", body, *waiting)["id"] == "a"
    assert daemon.http("HEAD", "/metrics") == (200, b"")
    metadata = curl(daemon, "/v2/models/add")
    assert metadata["outputs"] == [{"name": "y", "datatype": "FP32", "shape": [-1, 4]}]
    assert metadata["parameters"]["digest"] == digest
    assert metadata["parameters"]["route"].startswith("tflite/cpu")
    assert curl(daemon, "/v2/models/double")["inputs"][0]["parameters"] == {
        "scale": 0.5,
        "zero_point": 10,
    }
    index = curl(daemon, "/v2/repository/index", "-d", '{"ready": true}')
    assert [each["name"] for each in index][:-1] == [
        "add",
        "digits",
        "double",
        "pair",
        "sum",
        "swap",
        "two",
    ]


def test_a_picture_in_and_an_answer_out(daemon):
    from inference_engine import vision

    found = curl(daemon, "/v2/models/digits/predict", "--data-binary", f"@{DIGITS / 'seven.png'}")
    with daemon.load(DIGITS / "digits.yaml") as session:
        wanted = vision.Predictor(session)(DIGITS / "seven.png")
        assert len(daemon.loaded("digits.yaml")) == 1
    assert found.pop("digest") == session.digest != found.pop("revision")
    assert (found, wanted.class_ids[0]) == (wanted.to_dict(), 7)
    for name, body, words in [
        ("digits", str(DIGITS / "seven.png"), "The picture cannot be read"),
        ("two", (DIGITS / "seven.png").read_bytes(), "one picture"),
    ]:
        status, reply = daemon.http("POST", f"/v2/models/{name}/predict", body)
        assert (status, words in reply["error"]) == (400, True), reply
        assert "session." not in reply["error"]
    picture = (DIGITS / "seven.png").read_bytes()
    status, reply = daemon.http("POST", "/v2/models/digits/predict?top=1", picture)
    assert (status, "descriptor" in reply["error"]) == (400, True)


@pytest.mark.slow
def test_a_published_detector_needs_only_its_file(service):
    daemon = service(http=True)
    shutil.copy(shared("vision/coco_ssd_metadata.tflite"), daemon.models / "ssd.tflite")
    picture = shared("vision/cats_and_dogs.jpg")
    found = json.dumps(
        curl(daemon.start(), "/v2/models/ssd/predict", "--data-binary", f"@{picture}")
    )
    assert '"detect"' in found and '"cat"' in found and '"dog"' in found


@pytest.mark.slow
def test_an_export_with_its_own_preprocessing_answers_as_in_python(service):
    from inference_engine import vision

    daemon, picture = service(http=True), shared("vision/cats_and_dogs.jpg")
    text = f"model: {shared('vision/yolox_nano.onnx')}\ndecode: {{kind: yolox}}\n"
    (descriptor := daemon.models / "yolox.yaml").write_text(text)
    found = daemon.start().predict("yolox", picture.read_bytes(), "?threshold=0.4")[1]
    with ie.load(descriptor) as session:
        assert found.items() >= vision.Predictor(session, threshold=0.4)(picture).to_dict().items()
    assert found["class_ids"] == [15, 15, 15, 77]


def test_shapes_that_only_the_runtime_finds_wrong_are_the_requests_fault(daemon):
    pair = [tensor(np.ones((2, 4)), name="a"), tensor(np.ones((3, 4)), name="b")]
    status, reply = daemon.http("POST", "/v2/models/pair/infer", {"inputs": pair})
    assert (status, "broadcast" in reply["error"]) == (400, True), reply


def test_each_request_to_a_stateful_model_starts_afresh(daemon):
    for _ in range(2):
        assert daemon.infer("sum")[1]["outputs"][0]["data"] == [1, 2, 3, 4]


def test_another_signature(daemon):
    body = {"inputs": [tensor(X[0, :2], name="c")], "parameters": {"signature": "other"}}
    (output,) = daemon.http("POST", "/v2/models/two/infer", body)[1]["outputs"]
    assert (output["name"], output["data"]) == ("twice", [2, 4])


@pytest.mark.parametrize("rows", [0, 256, 257, 2000])
def test_a_json_answer_of_any_length(daemon, rows):
    x = np.arange(4 * rows, dtype=np.float32).reshape(rows, 4)
    (output,) = daemon.infer("add", x)[1]["outputs"]
    assert (output["shape"], output["data"]) == ([rows, 4], list(range(2, 4 * rows + 2)))


def test_what_json_cannot_hold_is_still_json(daemon):
    body = json.dumps({"inputs": [tensor(data=[float("inf"), 1, 2, 3])]})
    assert daemon.http("POST", INFER, body)[1]["outputs"][0]["data"] == ["inf", 3, 4, 5]


def inputs(*tensors, **fields):
    return {"inputs": list(tensors), **fields}, {}


RAW = {"Inference-Header-Content-Length": "0"}
INT8 = {"datatype": "INT8"}


@pytest.mark.parametrize(
    ("model", "request_", "status", "words"),
    [
        ("ad", inputs(tensor()), 404, "Did you mean add?"),
        ("broken", inputs(tensor()), 503, "looks like a web page"),
        ("add/versions/2", inputs(tensor()), 404, "its only version"),
        ("add", (b"", {}), 400, "not JSON"),
        ("add", (b"[" * 100_000, {}), 400, "not JSON"),
        ("add", (b"[]", {}), 400, "JSON object"),
        ("add", ({"inputs": {"x": 1}}, {}), 400, '"inputs" must be an array'),
        ("add", inputs(), 400, 'Input "x" is missing'),
        ("add", inputs([1, 2]), 400, "must be an object"),
        ("add", inputs(tensor(), tensor()), 400, "given twice"),
        ("add", inputs(tensor(name="X")), 400, "Did you mean x?"),
        ("add", inputs(tensor(datatype="FP64")), 400, "needs the datatype FP32"),
        ("add", inputs(tensor(shape=[-1, 4])), 400, "whole numbers from 0"),
        ("add", inputs(tensor(shape=[1 << 40, 4])), 413, "max request size"),
        ("add", inputs(tensor(shape=[100_000, 4])), 413, "max request size"),
        ("add", inputs(tensor(shape=[2, 4])), 400, "its data has [4]"),
        ("add", inputs(tensor(data=[[1, 2], [3, 4]])), 400, "its data has [2, 2]"),
        ("add", inputs(tensor(data=[1, 2, 3, [4]])), 400, "cannot hold [4]"),
        ("add", inputs(tensor(data=[1, 2, 3, "4"])), 400, "cannot hold '4'"),
        ("add", inputs(tensor(data=[1, 2, 3, None])), 400, "cannot hold None"),
        ("add", inputs(tensor(data=[1, 2, 3, 1e39])), 400, "FP32 cannot hold"),
        ("double", inputs(tensor(data=[1, 2, 3, 200], **INT8)), 400, "INT8 cannot hold"),
        ("double", inputs(tensor(data=[1, 2, 3, 0.5], **INT8)), 400, "cannot hold 0.5"),
        ("double", inputs(tensor()), 400, "scale 0.5, zero point 10"),
        ("add", inputs(tensor(), outputs=[{"name": "z"}]), 400, 'no output "z"'),
        ("add", inputs(tensor(), parameters={"sequence_id": 4}), 400, "not supported"),
        ("add", inputs(tensor(), parameters={"signature": "s"}), 400, "no named signatures"),
        ("sum", inputs(tensor(shape=[1 << 40, 4])), 400, "needs the shape [1, 4]"),
        ("add", (bytes(20), RAW), 400, "needs 16 bytes"),
        ("two", (bytes(16), RAW), 400, "must have one input"),
        ("add", binary(bytes(12)), 400, "needs 16 bytes"),
        ("add", binary(bytes(20), parameters={"binary_data_size": 16}), 400, "4 bytes more"),
        ("add", binary(bytes(8), parameters={"binary_data_size": 16}), 400, "There are 8"),
        ("add", (b"{}", {"Inference-Header-Content-Length": "3"}), 400, "has 2 bytes"),
        ("add", (b"{}", {"Inference-Header-Content-Length": "-1"}), 400, "number of bytes"),
        ("swap", binary(b"\xff" * 8, name="words", datatype="BYTES", shape=[2]), 400, "2 strings"),
        (
            "swap",
            binary(b"\1\0\0\0\xff" * 2, name="words", datatype="BYTES", shape=[2]),
            400,
            "UTF-8",
        ),
        ("add", (b" " * 300_000, {}), 413, "as binary data"),
        ("add", (b"", {"Content-Length": 1 << 40}), 413, "max request size"),
        ("add", (iter([bytes(1 << 19)] * 3), {}), 413, "max request size"),
        ("add", (gzip.compress(bytes(1 << 23)), {"Content-Encoding": "gzip"}), 413, "max request"),
        ("add", (b"plain", {"Content-Encoding": "gzip"}), 400, "not valid gzip"),
        ("add", (gzip.compress(b"{}")[:-1], {"Content-Encoding": "gzip"}), 400, "too early"),
        ("add", (b"{}", {"Content-Encoding": "br"}), 415, "gzip or deflate"),
        ("add", (b"{}", {"Host": "other.example"}), 400, "[service] hosts"),
        ("add", (b"{}", {"Host": "localhost.other.example"}), 400, "[service] hosts"),
        ("add", (b"{}", {"Origin": "https://other.example"}), 403, "web page"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_refused_with_its_cause(daemon, model, request_, status, words):
    got, reply = daemon.http("POST", f"/v2/models/{model}/infer", *request_)
    assert (got, words in reply["error"]) == (status, True), reply


@pytest.mark.parametrize("host", ["localhost:1", "[::1]:8000", "Board.Example.", "127.0.0.1"])
def test_the_names_of_this_host(daemon, host):
    assert daemon.http("GET", "/v2/health/live", headers={"Host": host}) == (200, {"live": True})


@pytest.mark.parametrize("rows", [1, 30_000])
def test_a_client_that_offers_http2_is_answered_in_http1(daemon, rows):
    body, headers = all_binary(rows)
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAMA"}
    status, reply = daemon.http("POST", INFER, body, headers | offer)
    assert (status, reply[-16 * rows :]) == (200, (X + 2).tobytes() * rows)


def test_a_name_that_is_no_text_is_served_and_counted_as_its_escapes(daemon):
    assert daemon.infer("z%22%5Cudcff%5Cn")[1]["outputs"][0]["data"] == [4, 5, 6, 7]
    line = r'runs_total{model="z\"\\udcff\\n",route="tflite"} 1.0'
    assert line in daemon.http("GET", "/metrics")[1].decode()


def test_with_a_header_length_of_0_the_body_is_the_one_input(daemon):
    rows = np.arange(12, dtype=np.float32)
    status, reply = daemon.http("POST", INFER, rows.tobytes(), RAW)
    assert (status, reply[-48:]) == (200, (rows + 2).tobytes())
    assert json.loads(reply[:-48])["outputs"][0]["shape"] == [3, 4]


def test_metrics(daemon):
    before = daemon.metrics()
    for _ in range(3):
        daemon.infer("sum")
    after = daemon.metrics()
    changes = {key[0]: value - before[key] for key, value in after.items() if value != before[key]}
    assert changes.pop("latency_seconds_sum") == pytest.approx(changes.pop("running_seconds_sum"))
    counted = [f"{each}_seconds_count" for each in ("latency", "waiting", "running")]
    assert changes == dict.fromkeys(["runs_total", *counted], 3)
    assert [after[key, "sum"] for key in ("queue_depth", "sessions", "crashes_total")] == [0, 1, 0]


def test_a_token_is_needed_where_one_is_set_and_can_be_changed(service, tmp_path):
    (path := tmp_path / "token").write_text(f"{TOKEN}\r\n", "utf-8-sig")
    daemon = service(http=True, token_file=path).start()

    def status(value, path="/v2"):
        return daemon.http("GET", path, headers={"Authorization": value} if value else {})[0]

    assert status(f"Bearer {TOKEN}") == status(f"bearer {TOKEN}") == 200
    for value in (None, "Bearer", f"Bearer {TOKEN[:-1]}", f"Basic {TOKEN}", TOKEN, "Bearer é"):
        assert status(value) == status(value, "/metrics") == 401
    path.write_text(TOKEN[::-1])
    eventually(lambda: status(f"Bearer {TOKEN[::-1]}") == 200)
    assert status(f"Bearer {TOKEN}") == 401


def test_the_manuals_examples(daemon):
    page = (ROOT / "docs" / "service.md").read_text().replace(":8000", f":{daemon.port}")
    (code,) = re.findall(r"(?ms)^```py\n(.*?)^```", page)
    assert python(code).stdout == re.search(r"# prints: (.*\n)", code)[1]
    page = page.replace("--unix-socket /run/inference-engine/http ", "")
    page = page.replace("//localhost/", f"//127.0.0.1:{daemon.port}/")
    command, promised = re.search(r"(?m)^\$ (curl .*)\n(.*)", page).groups()
    printed = subprocess.check_output(
        [*command.split(), "-s", "--noproxy", "*"], cwd=ROOT, text=True
    )
    assert re.fullmatch(".*".join(map(re.escape, promised.split("..."))), printed.strip())
