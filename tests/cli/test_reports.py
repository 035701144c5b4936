"""explain, inspect, bench and the help."""

import json
import re

import pytest

from tests.support import DIGITS, ROOT, cli, quantized_model

COMMANDS = [
    *("run", "predict", "explain", "inspect", "bench", "doctor"),
    *("compare", "plan", "tune", "serve", "status", "cache", "template"),
]


def test_the_help_lists_every_command():
    listed = cli("--help").stdout.partition("Commands:")[2]
    assert re.findall(r"(?m)^  (\w+)", listed) == COMMANDS


def test_explain_shows_every_route_with_the_line_that_decided(ini):
    config = ini("[NPU backend]\ntype = VIVANTE\n[TFLITE]\nAPI framework = MLAPI")
    text = cli("explain", "--config", config).stdout
    assert text.startswith(f"Configuration: {config}\n")
    assert f"tflite/cpu -> MLAPI -> tflite, in a worker\n  - {config}:4: [TFLITE] API" in text
    assert f"any/npu -> MLAPI -> vivante, in a worker\n  - {config}:2: [NPU backend]" in text
    rows = json.loads(cli("explain", "--config", config, "--json").stdout)["routes"]
    routed = {row["request"] for row in rows if row["route"]}
    names = ("tflite", "one", "opencv", "armnn", "mlapi", "onnxruntime", "openvino", "ncnn")
    assert routed == {f"{n}/{d}" for n in names for d in ("cpu", "gpu")} | {
        "openvino/npu",
        "vivante/npu",
        "any/npu",
    }


def test_explain_follows_one_request_through_its_fallbacks(ini, add):
    assert cli("explain", add, "--device", "npu").returncode == 1
    config = ini("[NPU backend]\nfallback = TFLITE")
    result = cli("explain", add, "--device", "npu", "--config", config, "--json")
    refused, fallback = json.loads(result.stdout)["routes"]
    assert (result.returncode, fallback["route"]["runtime"]) == (0, "tflite")
    assert "no NPU" in refused["problem"]


def test_explain_prints_the_template_and_says_where_it_belongs():
    result = cli("explain", "--template")
    assert result.stdout == (ROOT / "etc/backend_path.ini").read_text()
    assert "/etc/inference/inference_engine_backend_path.ini" in result.stderr


def test_inspect(tmp_path):
    text = cli("inspect", quantized_model(tmp_path / "m.bin")).stdout
    assert text.startswith("m.bin: tflite, ")
    assert re.search(r"input 0 +x +int8\[1,4\] +scale 0.5, zero point 10", text)
    (report,) = json.loads(cli("inspect", DIGITS / "digits.yaml", "--json").stdout)["models"]
    assert report["operators"] == {"CONV_2D": 2} | dict.fromkeys(
        ["MAX_POOL_2D", "RESHAPE", "FULLY_CONNECTED", "SOFTMAX"], 1
    )


def test_bench_prints_onert_runs_report_then_percentiles_and_memory(add):
    lines = re.sub(r"\d+(\.\d{3})? (ms|kb)", r"# \2", cli("bench", add, "-b", "mlapi").stdout)
    assert lines.splitlines() == [
        "=" * 35,
        "MODEL_LOAD   takes # ms",
        "PREPARE      takes # ms",
        "EXECUTE      takes # ms",
        "- MEAN     :  # ms",
        "- MAX      :  # ms",
        "- MIN      :  # ms",
        "- GEOMEAN  :  # ms",
        "=" * 35,
        "Percentiles",
        "- P50      :  # ms",
        "- P90      :  # ms",
        "- P99      :  # ms",
        "Peak memory",
        "- APP      :  # kb",
        "- WORKERS  :  # kb",
        "=" * 35,
    ]


@pytest.mark.usefixtures("faulty")
def test_bench_leaves_the_warm_up_out(add, tmp_path):
    flags = ["-r", 7, "-w", 3, "-b", "faulty", "-s", "log=./log", "--trace", "t.json", "--json"]
    execute = json.loads(cli("bench", add, *flags, cwd=tmp_path).stdout)["execute_ms"]
    assert 0 < execute["min"] <= execute["geomean"] <= execute["mean"] <= execute["max"]
    assert (tmp_path / "log").read_text().count("run") == 10
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert [event["name"] for event in events] == ["read", "bind", "load", *["run"] * 7]


@pytest.mark.parametrize("place", [["picture.jpg"], ["picture.jpg", "--frames"]])
def test_a_usage_error_shows_no_password(place):
    done = cli("predict", "model.tflite", *place, "rtsp://admin:secret@door.invalid/live")
    assert done.returncode == 2
    assert "secret" not in done.stderr and "admin" not in done.stderr
