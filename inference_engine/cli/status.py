"""`inference-engine status`."""

from __future__ import annotations

import datetime
from typing import Any

from inference_engine.cli import common
from inference_engine.config.reader import read_config
from inference_engine.errors import printable

_FAULTS = ("errors", "crashes", "timeouts", "restarts", "disagreements", "turned away")


def command(config: common.ConfigOption = None, as_json: common.JsonOption = False) -> None:
    """Show what the service has loaded, where, for whom, and how it fares.

    Exits 1 if no service answers.
    """
    from inference_engine.isolation.service import status

    state = status(read_config(config))
    if as_json:
        common.print_json(state)
        return
    uptime = datetime.timedelta(seconds=round(state["uptime"]))
    places = " and ".join(filter(None, [state["socket"], state["http"]]))
    print(printable(f"Process {state['pid']}, up {uptime}, at {places}"))
    print(printable(f"Configuration: {state['config']}"), end="\n\n")
    if state["models"]:
        header = [
            "model",
            "digest",
            "route",
            "worker",
            "used by",
            "waiting",
            "runs",
            "mean ms",
            "faults",
        ]
        common.print_table(header, map(_row, state["models"]))
    else:
        print("No model is loaded.")
    for name, problem in state["problems"].items():
        print(f"\n! {printable(name)}: {printable(problem, keep=chr(10))}")


def _row(model: dict[str, Any]) -> list[object]:
    users = [f"HTTP as {name}" for name in model["http"]]
    for client in model["clients"]:
        priority = "" if client["priority"] == "normal" else f", {client['priority']}"
        times = f" ×{client['sessions']}" if client["sessions"] > 1 else ""
        users.append(f"{client['name']} (pid {client['pid']}{priority}){times}")
    stats = {**model["stats"], "turned away": model["turned_away"]}
    return [
        model["name"],
        model["digest"][:12],
        model["label"],
        ",".join(map(str, model["workers"])) or "-",
        ", ".join(users) or "nobody",
        model["waiting"],
        stats["runs"],
        "-" if model["mean_ms"] is None else f"{model['mean_ms']:.2f}",
        ", ".join(f"{key} {stats[key]}" for key in _FAULTS if stats[key]) or "none",
    ]
