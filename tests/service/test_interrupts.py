"""Ctrl-C in a call through the service."""

import itertools

from tests.session.test_interrupts import check_shape_changes
from tests.support import add_model, cli


def test_no_interrupt_leaves_a_later_call_wrong(service, tmp_path):
    daemon = service().start()
    with daemon.load(add_model(tmp_path / "m.tflite", (-1, 4)), "tflite") as session:
        check_shape_changes(session, itertools.count())


def test_a_line_break_in_a_name_forges_no_line_of_status(service, tmp_path):
    daemon = service().start()
    with daemon.load(add_model(tmp_path / "a\nforged.tflite"), "tflite"):
        printed = cli("status", "--config", daemon.ini).stdout
    assert "a\\nforged.tflite" in printed and "\nforged" not in printed
