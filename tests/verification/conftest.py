import pytest


@pytest.fixture
def miswired(install_plugin, cache):
    """Installs the backend `miswired`; see doubles/miswired_plugin.py."""
    install_plugin("miswired", module="tests.doubles.miswired_plugin")
