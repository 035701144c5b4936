import pytest

from tests.support import require


@pytest.fixture(scope="module", autouse=True)
def _runtime():
    require("opencv")
