import json
import os
import shutil
import signal
import subprocess
import sys

import cv2
import numpy as np
import pytest
from PIL import Image

import inference_engine as ie
from inference_engine.cli.main import main
from inference_engine.vision.video import Recorder, open_video
from tests.batch import test_cluster
from tests.batches import read_rows
from tests.support import ROOT, eventually, python
from tests.vision.models import best_channel, mean_color, plain

cluster, gate = test_cluster.cluster, test_cluster.gate

DETECTOR = ROOT / "examples" / "digits_detector" / "detector.yaml"
BOARD = DETECTOR.with_name("board.png")
RAW = ("--mean", 0, "--std", 1)


@pytest.fixture
def predict(capsys, monkeypatch, tmp_path):
    """Runs the command in this process, and gives its status, output and messages."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENCV_FFMPEG_LOGLEVEL", "-8")
    monkeypatch.setenv("DASK_LOGGING__DISTRIBUTED", "critical")
    mean_color("colors.tflite")
    best_channel("regions.tflite")

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["inference-engine", "predict", *map(str, arguments)])
        with pytest.raises(SystemExit) as end:
            main()
        return end.value.code, *capsys.readouterr()

    return run


def film(path, count, size=(64, 48)):
    """Frame n is red, green or blue by n % 3, with some noise for the codec to store."""
    codec = cv2.VideoWriter.fourcc(*("MJPG" if str(path).endswith("avi") else "mp4v"))
    writer = cv2.VideoWriter(str(path), codec, 10, size)
    noise = np.random.default_rng(0).integers(0, 9, (*size[::-1], 3), np.uint8)
    for n in range(count):
        writer.write(plain(np.eye(3)[2 - n % 3] * 200, *size) + noise)
    writer.release()
    return path


def frames(path):
    return [frame.pixels for frame in open_video(str(path))]


def test_the_bundled_detector_reads_its_board_and_draws_on_it(predict):
    status, table, said = predict(DETECTOR, BOARD, "--draw", "new/found.png", "-o", "found.jsonl")
    header, *rows = map(str.split, table.splitlines())
    assert (status, header) == (0, ["score", "label", "class", "x1", "y1", "x2", "y2"])
    rows.sort(key=lambda row: int(row[3]))
    assert [row[1] for row in rows] == ["two", "zero", "seven", "three", "six"]
    centres = np.array([row[3:] for row in rows], float).reshape(-1, 2, 2).mean(1)
    drawn_at = [(90, 130), (220, 100), (360, 140), (490, 110), (630, 130)]
    assert centres == pytest.approx(np.array(drawn_at), abs=10)
    assert "detect: letterbox to 72x24 (antialias, fill 0)" in said
    changed = (cv2.imread("new/found.png") != cv2.imread(str(BOARD))).any(2)
    assert all(changed[int(y2), int(x2)] for *_, x2, y2 in rows)
    assert read_rows("found.jsonl") == [json.loads(predict(DETECTOR, BOARD, "--json")[1])]


def test_labels_stay_text_and_nothing_found_is_said(predict, tmp_path):
    Image.new("RGB", (8, 8), (1, 0, 0)).save("p.png")
    (tmp_path / "l.txt").write_text("[red]\x1b[2J\ng\nb")
    assert r"[red]\x1b[2J" in predict("colors.tflite", "p.png", *RAW, "--labels", "l.txt")[1]
    assert predict("colors.tflite", "p.png", "--std", 9, "--threshold", 1)[:2] == (
        0,
        "nothing found\n",
    )


def test_classes_are_kept_by_label_or_id(predict):
    _, table, _ = predict(DETECTOR, BOARD, "--classes", "seven, 2")
    assert sorted(line.split()[1] for line in table.splitlines()[1:]) == ["seven", "two"]


def test_a_plugins_own_result_is_printed_as_json(predict):
    Image.new("RGB", (8, 8), (1, 2, 3)).save("p.png")
    assert json.loads(predict("colors.tflite", "p.png", *RAW, "--kind", "raw")[1]) == {
        "file": "p.png", "task": "raw", "width": 8, "height": 8, "outputs": [[[1, 2, 3]]],
    }  # fmt: skip


def test_a_mask_is_summarised_and_saved_as_class_ids(predict):
    Image.fromarray(np.hstack([plain((0, 9, 0), 48, 8), plain((0, 0, 9), 16, 8)])).save("p.png")
    _, table, _ = predict("regions.tflite", "p.png", *RAW, "--task", "segment", "--masks", "m.png")
    assert [line.split()[::3] for line in table.splitlines()[1:]] == [
        ["75.0%", "1"],
        ["25.0%", "2"],
    ]
    assert np.asarray(Image.open("m.png")).tolist() == [[1] * 48 + [2] * 16] * 8


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "only-here" / "sub").mkdir(parents=True)
    for name, color in (("a.jpg", "red"), ("b.bmp", "lime"), ("sub/c.png", "blue")):
        Image.new("RGB", (40, 30), color).save(tmp_path / "only-here" / name)
    (tmp_path / "only-here" / "bad.png").write_text("?")
    return tmp_path / "only-here"


def check_folder(predict, photos, *flags):
    command = ["regions.tflite", photos, *RAW, "--task", "segment", "-o", "rows.jsonl", *flags]
    command += ["--draw", photos / "drawn", "--masks", "masks"]
    assert predict(*command)[0] == 1
    shutil.copy(photos / "b.bmp", photos / "later.bmp")
    assert "5 of 5 samples (4 from before), 1 failed" in predict(*command)[2]
    rows = read_rows("rows.jsonl")
    assert [(r["file"], r.get("error_type") or r["classes"][0]["class_id"]) for r in rows] == [
        ("a.jpg", 0), ("b.bmp", 1), ("bad.png", "InputError"), ("sub/c.png", 2), ("later.bmp", 1)
    ]  # fmt: skip
    assert sorted(os.listdir(photos / "drawn")) == ["a.jpg", "b.bmp.png", "later.bmp.png", "sub"]
    assert np.asarray(Image.open("masks/sub/c.png.png")).tolist() == [[2] * 40] * 30
    assert "other settings" in predict(*command, "--fit", "crop")[2]


def test_a_folder_resumes_and_its_drawings_are_no_samples(predict, photos):
    check_folder(predict, photos, "--jobs", 2)


@pytest.mark.parametrize("folder", ["photos", "links"])
def test_a_sample_is_not_drawn_over_though_another_has_its_name(predict, tmp_path, folder):
    (tmp_path / "photos" / "day2").mkdir(parents=True)
    (tmp_path / "links").mkdir()
    for name in ("photos/1.png", "photos/day2/1.png", "links/1.png"):
        Image.fromarray(plain(len(name))).save(name)
    (tmp_path / "links" / "2.png").symlink_to(sample := tmp_path / "photos/day2/1.png")
    before = sample.read_bytes()
    status, _, said = predict("colors.tflite", folder, *RAW, "--draw", sample.parent)
    assert (status, "holds samples" in said, sample.read_bytes()) == (1, True, before)


def test_drawings_among_the_samples_may_be_drawn_again(predict, photos):
    try:
        os.setxattr(photos, "user.test", b"")
    except OSError:
        pytest.skip("This file system has no extended attributes.")
    for _ in range(2):
        assert "4 of 4 samples" in predict("colors.tflite", photos, *RAW, "--draw", photos / "d")[2]
    (photos / "d" / "a.jpg").unlink()
    shutil.copyfile(photos / "a.jpg", photos / "d" / "a.jpg")
    assert "holds samples" in predict("colors.tflite", photos, *RAW, "--draw", photos / "d")[2]


def test_a_drawn_video_keeps_its_pauses(predict):
    recorder = Recorder("in.mkv", 10)
    for seconds in (times := [0, 0.1, 0.2, 3, 3.02, 3.04]):
        recorder.write(plain(9), seconds)
    recorder.close()
    assert predict("colors.tflite", "in.mkv", *RAW, "--draw", "o.mkv")[0] == 0
    assert [frame.seconds for frame in open_video("o.mkv")] == pytest.approx(times)


@pytest.mark.slow
def test_a_cluster_sends_drawings_and_masks_back(predict, photos, cluster):
    cluster.add("")
    check_folder(predict, photos, "--scheduler", cluster.address)


def test_a_model_that_needs_settings_stops_a_folder_and_writes_no_row(predict, photos, tmp_path):
    status, _, said = predict("colors.tflite", photos, "-o", "rows.jsonl")
    assert (status, "`std: 1`" in said, read_rows("rows.jsonl")) == (1, True, [])


@pytest.mark.parametrize(("name", "jobs"), [("in.mp4", 1), ("in.avi", 2), ("http:in.mkv", 1)])
def test_a_video_gives_a_row_and_a_drawn_frame_for_each_frame(predict, tmp_path, name, jobs):
    film(tmp_path / name, 30)
    status, rows, _ = predict("colors.tflite", name, *RAW, "--json", "-j", jobs, "--draw", "o.mp4")
    rows = list(map(json.loads, rows.splitlines()))
    assert [(r["frame"], r["seconds"], r["class_ids"][0]) for r in rows] == [
        (n, n / 10, n % 3) for n in range(30)
    ]
    assert [2 - frame[-1, -1].argmax() for frame in frames("o.mp4")] == [n % 3 for n in range(30)]
    assert status == 0


def test_a_video_that_is_cut_short_keeps_what_came_before(predict, tmp_path):
    whole = film(tmp_path / "in.avi", 90).read_bytes()
    (tmp_path / "in.avi").write_bytes(whole[: len(whole) // 2])
    status, lines, said = predict("colors.tflite", "in.avi", *RAW, "--draw", "o.avi")
    count = len(lines.splitlines())
    assert (status, 30 < count < 50, len(frames("o.avi"))) == (1, True, count)
    assert f"ends after {count} of 90 frames" in said


def test_a_video_with_no_count_of_frames_is_still_known_to_be_cut_short(predict, tmp_path):
    whole = film(tmp_path / "in.mkv", 90).read_bytes()
    (tmp_path / "in.mkv").write_bytes(whole[: len(whole) // 2])
    status, lines, said = predict("colors.tflite", "in.mkv", *RAW)
    assert status == 1
    assert f"damaged after {len(lines.splitlines())} frames" in said


def test_a_damaged_frame_ends_a_video(predict, tmp_path):
    parts = film(tmp_path / "in.avi", 30).read_bytes().split(b"\xff\xd8")
    parts[11] = bytes(len(parts[11]) - 8) + parts[11][-8:]
    (tmp_path / "in.avi").write_bytes(b"\xff\xd8".join(parts))
    status, lines, said = predict("colors.tflite", "in.avi", *RAW)
    assert (status, len(lines.splitlines()), "damaged after 10 frames" in said) == (1, 10, True)


def test_a_camera_is_read_until_it_has_given_enough_or_stops(predict, tmp_path, monkeypatch):
    capture, opened = cv2.VideoCapture, []
    path = str(film(tmp_path / "in.avi", 5))
    monkeypatch.setattr(cv2, "VideoCapture", lambda *how: opened.append(how) or capture(path))
    status, line, said = predict("colors.tflite", 2, *RAW, "--frames", 1, "--json")
    row = json.loads(line)
    assert (status, opened) == (0, [(2, cv2.CAP_V4L2)])
    assert (row["class_ids"][0], row["dropped"]) == (row["frame"] % 3, row["frame"])
    assert f"1 frames, {row['frame']} dropped" in said
    assert "Camera 2 stopped giving frames after 5" in predict("colors.tflite", 2, *RAW)[2]
    path = "absent"
    assert "Camera 2 cannot be opened" in predict("colors.tflite", 2, *RAW)[2]


@pytest.mark.slow
@pytest.mark.parametrize("jobs", ["1", "2"])
def test_ctrl_c_leaves_whole_rows_and_a_video_that_plays(predict, tmp_path, jobs):
    command = [sys.executable, "-m", "inference_engine", "predict", "colors.tflite", "--std", "1"]
    with subprocess.Popen(
        [*command, film(tmp_path / "in.avi", 5000), "--json", "--draw", "o.mp4", "-j", jobs],
        stdout=subprocess.PIPE,  # It fills, so the run cannot finish first.
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as run:
        eventually(lambda: run.stdout.peek(1).count(b"\n"), 60)
        run.send_signal(signal.SIGINT)
        rows, said = [json.loads(line) for line in run.stdout], run.stderr.read()
    assert (run.returncode, b"Traceback" in said, b"interrupted after" in said) == (
        130,
        False,
        True,
    )
    assert len(frames("o.mp4")) - len(rows) in (0, 1)


@pytest.mark.slow
def test_memory_stays_flat_over_a_video(predict, tmp_path):
    code = """if True:
        import atexit
        peak = lambda: open("/proc/self/status").read().split("VmHWM:")[1].split()[0]
        atexit.register(lambda: print(peak()))
        from inference_engine.cli.main import main
        main()
    """
    film(tmp_path / "in.mp4", 600, (640, 360))
    command = ["predict", "colors.tflite", "in.mp4", *RAW, "-j", 2, "--draw", "o.mp4", "--frames"]
    short, long = (int(python(code, *command, n).stdout.split()[-1]) for n in (100, 600))
    assert long - short < 60_000  # In KiB. The 500 further frames are 337,500.


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["absent.jpg"], 1, "absent.jpg does not exist"),
        (["notes.txt"], 1, "not a kind of picture"),
        (["broken.mp4"], 1, "is damaged"),
        (["p.png", "--masks", "m.png"], 1, "has no masks"),
        (["p.png", "--draw", "p.png"], 2, "would overwrite p.png"),
        (["p.png", "-o", "colors.tflite"], 2, "would overwrite colors.tflite"),
        (["only-here/sub", "--draw", "only-here"], 2, "could overwrite"),
        (["p.png", "--draw", "o.mp4"], 2, "End it in .png"),
        (["broken.mp4", "--draw", "o.png"], 2, "End it in .mp4"),
        (["p.png", "--threshold", "50"], 2, "from 0 to 1"),
        (["p.png", "--task", "detekt"], 2, "Did you mean detect"),
        (["p.png", "--scheduler", "nowhere"], 2, "needs a folder"),
    ],
)
def test_what_cannot_work_is_refused(predict, photos, tmp_path, arguments, status, words):
    Image.new("RGB", (8, 8)).save("p.png")
    for name in ("notes.txt", "broken.mp4"):
        (tmp_path / name).write_text("words\n" * 999)
    code, printed, said = predict("colors.tflite", *arguments, *RAW)
    assert (code, printed, words in said) == (status, "", True)


def test_a_video_that_cannot_be_written_is_an_error(tmp_path):
    (tmp_path / "o.mp4").mkdir()
    with pytest.raises(ie.InferenceEngineError, match="cannot be written"):
        Recorder(str(tmp_path / "o.mp4"), 10).write(plain(0))


def test_one_picture_does_not_replace_a_folders_results(predict, tmp_path):
    os.mkdir("in")
    shutil.copy(BOARD, "in")
    assert predict(DETECTOR, "in", "-o", "rows.jsonl")[0] == 0
    rows = (tmp_path / "rows.jsonl").read_text()
    status, _, messages = predict(DETECTOR, BOARD, "-o", "rows.jsonl")
    assert (status, (tmp_path / "rows.jsonl").read_text()) == (2, rows)
    assert "folder's results" in messages
    assert [predict(DETECTOR, BOARD, "-o", "one.jsonl")[0] for _ in range(2)] == [0, 0]
