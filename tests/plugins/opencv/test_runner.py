"""Versions, threads and devices."""

import importlib
from concurrent.futures import ThreadPoolExecutor

import pytest

import inference_engine as ie
from tests.plugins.opencv.reference import alone
from tests.support import python


@pytest.fixture
def cv2():
    return importlib.import_module("cv2")


@pytest.fixture
def calls(cv2, monkeypatch):
    """Each call on a network, with its arguments and OpenCV's thread count at the time."""
    made, read = [], cv2.dnn.readNetFromTFLite

    class Watched:
        def __init__(self, *arguments):
            self.net = read(*arguments)

        def __getattr__(self, name):
            def call(*arguments):
                made.append((name, arguments, cv2.getNumThreads()))
                if not (name.startswith("setPreferable") and "has CUDA" in made):
                    return getattr(self.net, name)(*arguments)
                return None

            return call

    monkeypatch.setattr(cv2.dnn, "readNetFromTFLite", Watched)
    return made


def offer_cuda(cv2, monkeypatch):
    targets = [cv2.dnn.DNN_TARGET_CUDA, cv2.dnn.DNN_TARGET_CUDA_FP16]
    monkeypatch.setattr(cv2.dnn, "getAvailableTargets", lambda backend: targets)


def test_an_older_wheel_is_unavailable_with_the_reason(add, tmp_path):
    (tmp_path / "cv2.py").write_text("raise SystemExit('imported')")
    (tmp_path / "opencv_contrib_python-4.14.0.94.dist-info").mkdir()
    code = "import sys, inference_engine as ie; ie.load(sys.argv[1], 'opencv')"
    error = python(code, add, cwd=tmp_path).stderr
    assert "BackendUnavailableError: opencv is unavailable: OpenCV 4.14.0.94 is older" in error
    assert "FULLY_CONNECTED bias" in error
    assert 'pip install "opencv-python-headless>=5.1"' in error


@pytest.mark.parametrize("version", ["4.14.0", "5.0.0-pre"])
def test_an_older_system_build_is_unavailable_too(add, cv2, monkeypatch, version):
    monkeypatch.setattr(cv2, "__version__", version)
    with pytest.raises(ie.BackendUnavailableError, match=f"OpenCV {version} is older than 5.1"):
        alone(add, "opencv")


def test_the_app_never_imports_opencv(add):
    code = (
        "import sys, inference_engine as ie;"
        "print(ie.load(sys.argv[1], 'opencv').run([[1, 2, 3, 4]])[0], 'cv2' in sys.modules)"
    )
    assert python(code, add).stdout == "[[3. 4. 5. 6.]] False\n"


def test_each_session_has_its_own_threads_and_the_app_keeps_its(add, cv2, calls):
    before = cv2.getNumThreads()
    wanted = [1, before + 2, None]
    sessions = [alone(add, "opencv", **({"threads": n} if n else {})) for n in wanted]
    calls.clear()
    for session in sessions:
        session.run([[1, 2, 3, 4]])
        assert cv2.getNumThreads() == before
    assert [count for name, _, count in calls if name == "forward"] == [1, before + 2, before]


def test_threads_of_the_app_may_share_sessions(add, cv2):
    before = cv2.getNumThreads()
    sessions = [alone(add, "opencv", threads=count) for count in (1, 3)]
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda n: sessions[n % 2].run([[n] * 4])[0][0, 0], range(200))
        assert list(results) == list(range(2, 202))
    assert cv2.getNumThreads() == before


def test_a_gpu_request_fails_without_cuda(add, cv2, monkeypatch):
    def only_opencl(backend):
        return [cv2.dnn.DNN_TARGET_OPENCL] * (backend == cv2.dnn.DNN_BACKEND_OPENCV)

    monkeypatch.setattr(cv2.dnn, "getAvailableTargets", only_opencl)
    with pytest.raises(ie.BackendUnavailableError, match=r"would compute on the CPU.*CUDA"):
        alone(add, "opencv", device="gpu")


def test_a_gpu_request_fails_where_opencv_only_warns(add, cv2, monkeypatch):
    if len(cv2.dnn.getAvailableTargets(cv2.dnn.DNN_BACKEND_CUDA)):
        pytest.skip("this OpenCV has CUDA, so it has nothing to warn of")
    offer_cuda(cv2, monkeypatch)
    level = cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
    try:
        with pytest.raises(ie.BackendUnavailableError, match="on the CPU: it warns"):
            alone(add, "opencv", device="gpu")
    finally:
        assert cv2.utils.logging.setLogLevel(level) == cv2.utils.logging.LOG_LEVEL_SILENT


@pytest.mark.parametrize(("allowed", "target"), [(False, "CUDA"), (True, "CUDA_FP16")])
def test_the_gpu_is_fp32_unless_fp16_is_allowed(add, cv2, calls, monkeypatch, allowed, target):
    offer_cuda(cv2, monkeypatch)
    calls.append("has CUDA")
    with alone(add, "opencv", device="gpu", allow_fp16=allowed) as session:
        assert f"OpenCV computes on its {target} target." in session.route.reasons
    asked = {name: arguments for name, arguments, _ in calls[1:]}
    assert asked["setPreferableBackend"] == (cv2.dnn.DNN_BACKEND_CUDA,)
    assert asked["setPreferableTarget"] == (getattr(cv2.dnn, f"DNN_TARGET_{target}"),)
    assert asked["enableTF32"] == (allowed,)
