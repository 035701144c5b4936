import contextlib

import pytest

from tests.service.helpers import Service


@pytest.fixture
def service():
    """Makes a Service, not yet started, and ends it after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda *text, **keys: stack.enter_context(contextlib.closing(Service(*text, **keys)))
