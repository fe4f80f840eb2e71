"""Stands in for a container engine: follows a Dockerfile, and runs commands in sandboxes.

This machine's /usr and Python take the place of every base image.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from string import Template

import psutil

from tests.needs import ROOT, program

PYTHON = Path(sys._base_executable).resolve()
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/sys", PYTHON.parent.parent)
_SYSTEM_SETTINGS = ("/etc/ld.so.cache", "/etc/alternatives", "/etc/ssl")


@dataclass
class Image:
    root: Path
    env: dict = field(default_factory=lambda: {"PATH": "/python:/usr/bin:/bin"})
    entrypoint: list = field(default_factory=list)
    user: str = "0:0"
    workdir: str = "/"
    borrowed: tuple = ()
    """This machine's folders that it needs beside the system's."""

    def __post_init__(self):
        (self.root / "python").mkdir(parents=True)
        (self.root / "python/python").symlink_to(PYTHON)

    def path(self, inside):
        return self.root / inside.lstrip("/")

    def sandbox(self, *borrowed):
        words = [program("bwrap"), "--die-with-parent", "--unshare-pid", "--bind", self.root, "/"]
        words += ["--dev", "/dev", "--proc", "/proc", "--chdir", self.workdir]
        for path in (*_SYSTEM, *self.borrowed, *borrowed):
            words += self.mount("--ro-bind-try", path, path)
        return words

    def mount(self, how, outside, inside):
        _room(self.path(str(inside)))  # Or bwrap makes the folders above it, for root alone.
        return [how, outside, inside]


def image_of(name, folder, user="0:0"):
    """For a third party's image: this machine's build of the same program."""
    path = Path(program(name)).resolve()
    image = Image(folder, entrypoint=[str(path)], user=user, borrowed=(path.parent.parent,))
    image.env["PATH"] += f":{path.parent}"
    return image


def build(dockerfile, folder):
    stages, arguments = {}, {}
    text = dockerfile.read_text().replace("\\\n", " ")
    for line in [line for line in text.splitlines() if line and not line.startswith("#")]:
        verb, rest = line.split(maxsplit=1)
        words = shlex.split(rest)
        match verb, words:
            case "FROM", [*_, name]:
                image = stages[name] = Image(folder / str(len(stages)))
            case "ARG", [pair]:
                arguments |= [pair.split("=")]
            case "ENV", [pair]:
                image.env |= [Template(pair).substitute(image.env).split("=")]
            case "COPY", [".", target]:
                _copy_context(image.path(target))
            case "COPY", [stage, source, target]:
                stages[stage.removeprefix("--from=")].path(source).rename(_room(image.path(target)))
            case "RUN", _:
                # The package index is reached as this machine reaches it.
                env = os.environ | arguments | image.env | {"TMPDIR": "/dev/shm"}
                command = [*image.sandbox("/etc", Path.home()), "sh", "-c", rest]
                done = subprocess.run(command, env=env, capture_output=True, text=True)
                assert done.returncode == 0, done.stdout + done.stderr
            case "WORKDIR", [path]:
                image.workdir = path
            case "USER", [user]:
                image.user = user
            case "ENTRYPOINT", _:
                image.entrypoint = json.loads(rest)
            case _:
                assert verb == "EXPOSE", line
    return image


def _room(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _copy_context(target):
    rules = (ROOT / ".dockerignore").read_text().splitlines()
    assert "*" in rules
    for name in [rule[1:] for rule in rules if rule.startswith("!")]:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, target / name, ignore=shutil.ignore_patterns("__pyc*"))
        else:
            shutil.copy(ROOT / name, _room(target / name))


@dataclass
class Container:
    """Its root is read-only. `mounts` maps paths inside to this machine's."""

    network: object
    host: object
    name: str
    image: Image
    env: dict
    mounts: dict
    user: str = ""

    def start(self, command):
        words = [*self.host.enter, *self.image.sandbox(*_SYSTEM_SETTINGS)]
        for inside, outside in {
            "/etc/resolv.conf": self.network.resolv_conf,
            **self.mounts,
        }.items():
            words += self.image.mount("--bind", outside, inside)
        uid, gid = (self.user or self.image.user).split(":")
        words += ["--remount-ro", "/", "setpriv", "--reuid", uid, "--regid", gid, "--clear-groups"]
        words[0] = program(words[0])
        return self.network.start([*words, *command], self.name, env=self.image.env | self.env)


def terminate(sandbox):
    """Signals the command itself, which is below bwrap and its init process."""
    psutil.Process(sandbox.pid).children()[0].children()[0].terminate()


def volume(path, owner):
    path.mkdir(parents=True, exist_ok=True)
    os.chown(path, owner, owner)
    return path
