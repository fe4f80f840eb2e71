import os
import subprocess

import aiohttp
import pytest

from loadtest.llama.tiny import write_tiny_model
from tests.deploy.containers import build
from tests.deploy.network import Network
from tests.needs import ROOT, program


@pytest.fixture(scope="session")
def image(tmp_path_factory):
    trial = [program("bwrap"), "--unshare-net", "--dev-bind", "/", "/", "true"]
    if os.geteuid() or subprocess.run(trial, capture_output=True).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs root, for namespaces")
    return build(ROOT / "deploy/Dockerfile", tmp_path_factory.mktemp("image"))


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model") / "tiny.gguf")


@pytest.fixture
def network(image, tmp_path):
    with Network(tmp_path) as network:
        yield network
    print(network.logs())


@pytest.fixture
async def http():
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True)) as http:
        yield http
