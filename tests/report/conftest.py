from tests.gateway.conftest import pytest_asyncio_loop_factories, rig  # noqa: F401
