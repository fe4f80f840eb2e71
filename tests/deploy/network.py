"""A network that reaches nothing else, with a host for each container and a name server."""

import contextlib
import ctypes
import os
import signal
import subprocess
from dataclasses import dataclass

from tests.needs import program

BRIDGE = "10.244.0.1"
_CLONE_NEWNET = 0x40000000


def ip(*commands, prefix=()):
    script = "\n".join(commands)
    subprocess.run([*prefix, program("ip"), "-batch", "-"], input=script, text=True, check=True)


@dataclass
class Host:
    address: str
    enter: list
    """What to put before a command to run it there."""


class Network(contextlib.ExitStack):
    """The calling thread lives in it, at `BRIDGE`, until the `with` block ends."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.resolv_conf = folder, folder / "resolv.conf"
        self._names, self._count = {}, 1

    def __enter__(self):
        with contextlib.ExitStack() as undo:
            undo.callback(self.close)
            libc = ctypes.CDLL(None, use_errno=True)
            outside = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
            self.callback(os.close, outside)
            assert libc.unshare(_CLONE_NEWNET) == 0, os.strerror(ctypes.get_errno())
            self.callback(libc.setns, outside, _CLONE_NEWNET)
            # A fixed hardware address, or the bridge takes that of each new port in turn.
            bridge = "link add hub address 02:00:00:00:00:01 type bridge"
            ip("link set lo up", bridge, f"addr add {BRIDGE}/24 dev hub", "link set hub up")
            self._serve_names()
            undo.pop_all()
        return self

    def start(self, command, log, **options):
        """A process that ends with the network. What it says goes to `log`.log."""
        with (self.folder / f"{log}.log").open("ab") as file:
            options = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file} | options
            process = self.enter_context(subprocess.Popen(list(map(str, command)), **options))
        self.callback(process.kill)
        return process

    def host(self, *names):
        self._count += 1
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        holder = self.start(["unshare", "--net", "sh", "-c", "echo; exec cat"], "hosts", **pipes)
        holder.stdout.readline()
        host = Host(f"10.244.0.{self._count}", ["nsenter", "--net", f"--target={holder.pid}"])
        link = f"link add v{self._count} up master hub type veth peer name eth0 netns {holder.pid}"
        ip(link)
        inside = f"addr add {host.address}/24 dev eth0", "link set eth0 up", "link set lo up"
        ip(*inside, prefix=host.enter)
        self.name(host, *names)
        return host

    def name(self, host, *names):
        self._names[host.address] = names
        lines = (f"{at} {name}\n" for at, all_names in self._names.items() for name in all_names)
        (self.folder / "hosts.new").write_text("".join(lines))
        (self.folder / "hosts.new").replace(self.folder / "hosts")
        self._dnsmasq.send_signal(signal.SIGHUP)

    def logs(self):
        files = sorted(self.folder.glob("*.log"))
        return "".join(f"\n== {file.stem}\n{file.read_text()[-2000:]}" for file in files)

    def _serve_names(self):
        self.resolv_conf.write_text(f"nameserver {BRIDGE}\n")
        command = [program("dnsmasq"), "--no-daemon", "--conf-file=/dev/null", "--no-resolv"]
        command += ["--no-hosts", "--address=/#/", f"--addn-hosts={self.folder / 'hosts'}"]
        self._dnsmasq = self.start(command, "dnsmasq", stderr=subprocess.PIPE)
        self._dnsmasq.stderr.readline()  # Before that, SIGHUP would end it.
