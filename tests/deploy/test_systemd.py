import configparser
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.deploy.containers import Container, image_of, terminate, volume
from tests.deploy.network import Host
from tests.deploy.talk import ADMIN_TOKEN, POOL_TOKEN, Deployed, recomputed_share
from tests.needs import ROOT, program

FOLDER = ROOT / "deploy/systemd"
UNITS = sorted(FOLDER.glob("*.service"))


def test_systemd_accepts_every_line(tmp_path):
    for unit in UNITS:  # It wants the programs to exist.
        text = unit.read_text().replace("/opt/kvhome/bin", str(Path(sys.executable).parent))
        (tmp_path / unit.name).write_text(text)
    command = [program("systemd-analyze"), "verify", *(tmp_path / unit.name for unit in UNITS)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "kvhome" not in done.stderr  # An unknown key is only a warning.


def start(unit, image, network, host, etc, model):
    parser = configparser.ConfigParser(interpolation=None)
    parser.optionxform = str
    parser.read_string(unit.read_text().replace("\\\n", " "))
    service = parser["Service"]
    lines = service.get("Environment", "").split()
    lines += (etc / Path(service["EnvironmentFile"]).name).read_text().splitlines()
    env = dict(line.split("=") for line in lines if not line.startswith("#"))
    state = service["StateDirectory"]
    mounts = {f"/var/lib/{state}": volume(network.folder / state, 900), "/etc/kvhome": etc}
    mounts["/srv/models/model.gguf"] = model
    container = Container(network, host, unit.stem, image, env, mounts, "900:900")
    return container.start(shlex.split(service["ExecStart"]))


@pytest.mark.timeout(400)
async def test_the_units_commands_keep_a_session_across_a_restart_of_its_engine(
    image, network, model, http
):
    etc = shutil.copytree(FOLDER, network.folder / "etc")
    secrets = (etc / "kvhome.env").read_text()
    secrets = re.sub("(?<=POOL_TOKEN=)", POOL_TOKEN, re.sub("(?<=N_TOKEN=)", ADMIN_TOKEN, secrets))
    (etc / "kvhome.env").write_text(secrets)
    llama = image_of("llama-server", network.folder / "llama")
    here = Host("127.0.0.1", enter=["env"])

    def run(name):
        unit = FOLDER / f"kvhome-{name}.service"
        return start(unit, llama if name == "llama" else image, network, here, etc, model)

    running = {name: run(name) for name in ("pool", "llama", "agent", "gateway")}
    gateway = Deployed(http, "127.0.0.1")
    await gateway.wait_for_nodes(1)
    await gateway.say(0)
    for name in ("agent", "llama"):
        terminate(running[name])
        assert running[name].wait(30) == 0
    assert (await gateway.send({"model": "model", "prompt": "?"}, "/v1/completions")).status >= 500
    run("llama"), run("agent")
    await gateway.wait_for_nodes(1)
    assert recomputed_share(await gateway.say(1)) < 0.1
