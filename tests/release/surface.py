"""Describes the installed product's public surface as plain data.

`python -m tests.release.surface` prints the part of it that the docs show. surface.json is that
part of the latest release.
"""

import enum
import importlib
import importlib.metadata
import inspect
import json
import re

from tests.support import DIGITS, ROOT, cli

MODULES = ("", ".errors", ".plugin", ".runner", ".tensors", ".models.schema", ".testing", ".tizen")
MODULES += (".vision",)
COMMANDS = ("run", "explain", "inspect", "bench", "doctor", "compare", "plan", "tune")
COMMANDS += ("predict",)
MODEL, PICTURE = DIGITS / "digits.yaml", DIGITS / "seven.png"
REPORTS = {
    "run": [MODEL, PICTURE],
    "explain": [MODEL],
    "inspect": [MODEL],
    "bench": [MODEL, "--runs", 2],
    "doctor": ["-b", "tflite", "-d", "cpu"],
    "compare": [MODEL, "-b", "tflite", "-d", "cpu"],
    "plan": [MODEL],
    "predict": [MODEL, PICTURE],
    "tune": [MODEL, "-b", "tflite", "-d", "cpu", "--budget", 120],
}
#: Names whose words the docs use for something else.
UNSHOWN = re.compile(
    r"(Session|Route|Config|Editor|Classification|Detections|Segmentation|Keypoints)\.__init__"
    r"|Config\.|Preprocess\.(order|values)|Route\.label|Case\.check|integers|pack$|schema$"
)
_PLAIN = (type(None), bool, int, float, str, tuple, enum.Enum)


def parameters(function):
    """[name, kind, default] for each. A default that is no plain value is just `optional`."""
    rows = []
    for each in inspect.signature(function).parameters.values():
        default = repr(each.default) if isinstance(each.default, _PLAIN) else "optional"
        rows.append([each.name, each.kind.name, None if each.default is each.empty else default])
    return rows


def members(name, value):
    yield name, parameters(value) if inspect.isfunction(value) else None
    if not inspect.isclass(value):
        return
    if issubclass(value, enum.Enum):
        yield from ((f"{name}.{member.name}={member.value}", None) for member in value)
        return
    ours = [base for base in value.__mro__ if base.__module__.startswith("inference_engine")]
    yield from ((f"{name}({base.__name__})", None) for base in ours[1:])
    for base in reversed(ours):
        for key in {*vars(base), *vars(base).get("__annotations__", ())}:
            if not key.startswith("_") or key in ("__init__", "__enter__", "__exit__"):
                member = getattr(value, key, None)
                routine = inspect.isfunction(member) or inspect.ismethod(member)
                yield f"{name}.{key}", parameters(member) if routine else None


def names(suffix):
    module = importlib.import_module(f"inference_engine{suffix}")
    public = getattr(module, "__all__", None) or [
        key
        for key, value in vars(module).items()
        if not key.startswith("_") and getattr(value, "__module__", None) == module.__name__
    ]
    return dict(pair for key in public for pair in members(key, getattr(module, key)))


def flags(command):
    listed = re.findall(r"(?m)^  (-[\w, /-]+?)(?:  | [A-Z<]|$)", cli(command, "--help").stdout)
    return sorted(re.findall(r"-[\w-]+", " ".join(listed)))


def keys(data, prefix=""):
    if isinstance(data, list):
        return {key for item in data for key in keys(item, prefix)}
    if not isinstance(data, dict):
        return set()
    return {prefix + key for key in data}.union(
        *(keys(v, f"{prefix}{k}.") for k, v in data.items())
    )


def report_keys(command):
    return sorted(keys(json.loads(cli(command, *REPORTS[command], "--json").stdout)))


def entry_points():
    points = importlib.metadata.distribution("inference-engine").entry_points
    return sorted(f"{point.group}:{point.name}" for point in points)


def documented(found):
    """Those of the names that stand in the docs' code. Apps only ever receive some classes."""
    docs = " ".join(page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")])
    code = " ".join(re.findall(r"(?s)```.*?```|`[^`\n]+`", docs))
    shown = {*re.findall(r"\w+", code), "Session", "__init__", "__enter__", "__exit__"}
    return {
        name: value
        for name, value in found.items()
        if shown.issuperset(re.findall(r"\w+", name.partition("=")[0])) and not UNSHOWN.match(name)
    }


if __name__ == "__main__":
    surface = {
        "names": {suffix: documented(names(suffix)) for suffix in MODULES},
        "flags": {command: flags(command) for command in COMMANDS},
        "json": {command: report_keys(command) for command in COMMANDS},
        "entry points": entry_points(),
    }
    # A line for each name: lists stay on one.
    text = json.dumps(surface, indent=1, sort_keys=True)
    print(re.sub(r"\n {4,}|\n {3}(?=\])", "", text))
