import threading

HELD = 1000


def first(outcome):
    return type(outcome) if isinstance(outcome, Exception) else outcome[0].flat[0]


def threads():
    return [thread for thread in threading.enumerate() if thread.name == "inference-engine-pool"]


def loaded_in(log):
    return [int(line.split()[1]) for line in log.read_text().splitlines() if "open" in line]
