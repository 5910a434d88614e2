import pytest

from tests.training.launch import LOOPBACK


@pytest.fixture(autouse=True)
def on_the_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
