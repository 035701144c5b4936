import fnmatch
import shlex

import pytest

import inference_engine as ie
from inference_engine_armnn import locate, network, plugin
from tests.support import compile_library


def install(prefix, site, minor, interpreter=True):
    generated = prefix / site / "pyarmnn" / "_generated"
    generated.mkdir(parents=True)
    (generated / f"_pyarmnn.cpython-3{minor}-aarch64-linux-gnu.so").touch()
    (prefix / site / "pyarmnn-29.0.0.egg-info").mkdir()
    (prefix / "bin").mkdir()
    if interpreter:
        (prefix / "bin" / f"python3.{minor}").touch(0o755)
    return str(prefix)


@pytest.mark.parametrize("site", ["lib/python3/dist-packages", "lib64/python3.10/site-packages"])
def test_the_interpreter_is_the_one_that_pyarmnn_was_built_for(tmp_path, site):
    orphan = install(tmp_path / "orphan", site, 12, interpreter=False)
    prefix = install(tmp_path / "usr [1]", site, 10)
    assert locate.system_pyarmnn([orphan, prefix]) == (f"{prefix}/bin/python3.10", "29.0.0")
    assert locate.system_pyarmnn([orphan]) is None


@pytest.mark.parametrize(
    ("abi", "name"),
    [("22.0.0", "Arm NN 20.08"), ("33.0.0", "Arm NN 23.08"), ("99.1.0", "Arm NN ABI 99.1.0")],
)
def test_a_release_is_named_as_arm_names_it(abi, name):
    assert locate.release(abi) == name


def test_without_arm_nn_the_error_gives_the_command(monkeypatch, add):
    monkeypatch.setattr(locate, "system_pyarmnn", lambda: None)
    monkeypatch.setattr(plugin, "probe_module", lambda _: plugin.Probe(unavailable="absent"))
    with pytest.raises(ie.BackendUnavailableError, match="sudo apt install python3-pyarmnn"):
        ie.load(add, "armnn", delegate="none")


@pytest.mark.parametrize(("abi", "parser"), [("22", "22"), ("33", "24t64")], ids=["12", "13"])
def test_the_command_names_the_packages_of_each_debian_release(abi, parser):
    wanted = [f"libarmnn-{kind}-backend{abi}" for kind in ("cpuacc", "cpuref")]
    wanted += ["python3-pyarmnn", f"libarmnntfliteparser{parser}"]
    offered = [*wanted, "libarmnntfliteparser-dev", f"libarmnn-gpuacc-backend{abi}"]
    patterns = shlex.split(plugin.inference_engine_backends()[0].install)[3:]
    assert sorted(n for p in patterns for n in fnmatch.filter(offered, p)) == sorted(wanted)


def test_gpuacc_needs_an_opencl_library_that_finds_a_platform(tmp_path, monkeypatch):
    def library(count):
        source = tmp_path / "cl.c"
        source.write_text(
            f"int clGetPlatformIDs(int n, void *p, int *c) {{ return !(*c = {count}); }}"
        )
        return str(compile_library(tmp_path / f"libOpenCL{count}.so", source))

    for names, cause in [([], "none of libabsent.so can"), ([library(0)], "no OpenCL platform")]:
        monkeypatch.setattr(network, "_OPENCL", ["libabsent.so", *names])
        with pytest.raises(ie.BackendUnavailableError, match=f"no OpenCL driver.*{cause}"):
            network._require_opencl()
    monkeypatch.setattr(network, "_OPENCL", ["libabsent.so", library(1)])
    network._require_opencl()
