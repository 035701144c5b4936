"""`inference-engine status`."""

from __future__ import annotations

import contextlib
import datetime
import os
import re
from pathlib import Path
from typing import Any

from inference_engine._util.text import decode
from inference_engine.cli import common
from inference_engine.config import reader
from inference_engine.config.registry import discover
from inference_engine.errors import ConfigError, printable

_FAULTS = ("errors", "crashes", "timeouts", "restarts", "disagreements", "turned away")
_HEADER = (
    "model", "digest", "revision", "route", "worker", "ready", "used by", "waiting", "runs",
    "mean ms", "of it waiting", "faults",
)  # fmt: skip


def command(config: common.ConfigOption = None, as_json: common.JsonOption = False) -> None:
    """Show what the service has loaded, where, for whom, and how it fares.

    Exits 1 if no service answers.
    """
    from inference_engine.isolation.service import status

    state = status(_lenient_config(config))
    if as_json:
        common.print_json(state)
        return
    uptime = datetime.timedelta(seconds=round(state["uptime"]))
    places = " and ".join(filter(None, [state["socket"], state["http"]]))
    print(printable(f"Process {state['pid']}, up {uptime}, at {places}"))
    print(printable(f"Configuration: {state['config']}"))
    absent = [name for name, model in state["served"].items() if not model["ready"]]
    print(printable(f"Not ready: {', '.join(absent)}" if absent else "Ready"), end="\n\n")
    if state["models"]:
        common.print_table(_HEADER, (_row(each, state["served"]) for each in state["models"]))
    else:
        print("No model is loaded.")
    for name, problem in state["problems"].items():
        print(f"\n! {printable(name)}: {printable(problem, keep=chr(10))}")


def _lenient_config(path: str | None) -> reader.Config:
    """A broken INI is a reason to ask for the status, so of such a one only `socket` is read."""
    try:
        return reader.read_config(path)
    except ConfigError as error:
        common.say(f"warning: {error}")
    path, texts = path or os.environ.get(reader.ENVIRONMENT_VARIABLE) or reader.SYSTEM_PATH, {}
    for file in (path, *reader.drop_ins(path)):
        with contextlib.suppress(OSError):
            text = decode(Path(file).read_bytes(), "replace")
            texts[file] = "\n".join(["[service]", *re.findall(r"(?im)^\s*socket\s*[=:].*", text)])
    return reader.parse_files(texts, path, discover())


def _row(model: dict[str, Any], served: dict[str, Any]) -> list[object]:
    users = [f"HTTP as {name}" for name in model["http"]]
    for client in model["clients"]:
        priority = "" if client["priority"] == "normal" else f", {client['priority']}"
        times = f" ×{client['sessions']}" if client["sessions"] > 1 else ""
        users.append(f"{client['name']} (pid {client['pid']}{priority}){times}")
    if model["owner"]:
        users = [f"{model['owner']} alone, after its faults"]
    revisions = [served[name]["revision"] for name in model["http"] if name in served]
    means = model["mean_ms"], model["mean_waiting_ms"]
    stats = {**model["stats"], "turned away": model["turned_away"]}
    return [
        model["name"],
        model["digest"][:12],
        ",".join(each[:12] for each in revisions if each) or "-",
        model["label"],
        ",".join(map(str, model["workers"])) or "-",
        "yes" if model["ready"] else "no",
        ", ".join(users) or "nobody",
        model["waiting"],
        stats["runs"],
        *("-" if mean is None else f"{mean:.2f}" for mean in means),
        ", ".join(f"{key} {stats[key]}" for key in _FAULTS if stats[key]) or "none",
    ]
