"""The conformance suite passes a sound plugin, and each of its checks catches a faulty one."""

import subprocess
import sys
from xml.etree import ElementTree

import pytest

from inference_engine.testing import Conformance
from tests.support import python
from tests.testing.faulty_plugin import FAULTS

CHECKS = {name for name in dir(Conformance) if name.startswith("test_")}


@pytest.fixture
def outcomes(install_plugin, tmp_path):
    """Runs some checks as an author would. Returns how each backend fared in them."""
    install_plugin("faulty", module="tests.testing.faulty_plugin")

    def run(checks):
        lines = ["from inference_engine.testing import Conformance"]
        for backend in checks:
            lines += [f"class Test_{backend}(Conformance):", f"    backend = {backend!r}"]
            lines += ["    may_refuse = ['stateful']"] * (backend == "wrong_instead_of_refusing")
        (tmp_path / "test_them.py").write_text("\n".join(lines))
        chosen = [f"test_them.py::Test_{b}::{c}" for b, names in checks.items() for c in names]
        command = [sys.executable, "-m", "pytest", "--tb=line", "--junitxml=report.xml", *chosen]
        subprocess.run(command, cwd=tmp_path, capture_output=True)
        found = {backend: set() for backend in checks}
        for test in ElementTree.parse(tmp_path / "report.xml").iter("testcase"):
            outcome = next((child.tag for child in test), "passed")
            found[test.get("classname").partition("Test_")[2]].add(outcome)
        return found

    return run


def test_each_check_catches_a_fault_and_passes_the_same_runner_without_it(outcomes):
    assert set(FAULTS.values()) == CHECKS
    found = outcomes({"sound": CHECKS} | {fault: [check] for fault, check in FAULTS.items()})
    assert found.pop("sound") == {"passed"}
    assert {fault: seen - {"passed"} for fault, seen in found.items()} == {
        fault: {"failure"} for fault in FAULTS
    }


def test_the_builder_needs_no_pytest():
    code = """
import sys
sys.modules["pytest"] = sys.modules["onnx"] = None
from inference_engine.testing import Case, GraphBuilder
graph = GraphBuilder()
print(graph.build([graph.input("x", [1])])[4:8].decode())
"""
    assert python(code).stdout == "TFL3\n"
