import pytest

from tests.gateway.conftest import rig

__all__ = ["rig"]


@pytest.fixture(autouse=True)
def outside_any_cluster(monkeypatch):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
