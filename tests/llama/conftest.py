import contextlib

import aiohttp
import pytest

from kvpool.client import PoolClient
from kvpool.server import PoolServer
from loadtest.llama.cluster import Cluster
from loadtest.llama.tiny import write_tiny_model
from tests.llama.rig import Rig
from tests.needs import program


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    return [write_tiny_model(directory / f"{seed}.gguf", seed) for seed in (0, 1)]


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path, program("llama-server")) as cluster:
        yield cluster


@pytest.fixture
async def http():
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True)) as http:
        yield http


@pytest.fixture
async def rig(cluster, models, http):
    async with contextlib.AsyncExitStack() as stack:
        pool = await stack.enter_async_context(PoolServer(cluster.directory / "pool"))
        client = await stack.enter_async_context(PoolClient(pool.address))
        yield Rig(stack, cluster, models[0], pool, client, http)
