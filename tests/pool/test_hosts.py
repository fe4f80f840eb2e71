"""Sharing between hosts that have only a network in common."""

import json
import os
import subprocess
import sys

import pytest

from tests.needs import ROOT, program

OWN_NAMESPACES = ["--map-root-user", "--net", "--mount", "--pid", "--mount-proc", "--kill-child"]


@pytest.mark.timeout(300)
def test_llama_nodes_share_through_valkey_and_seaweedfs_though_a_replica_dies(tmp_path):
    programs = [program(name) for name in ("llama-server", "valkey-server", "weed")]
    apart = [program("unshare"), *OWN_NAMESPACES]
    if subprocess.run([*apart, program("ip"), "link"], capture_output=True).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("cannot make network namespaces")
    command = [*apart, sys.executable, "-m", "tests.pool.hosts", tmp_path, *programs]
    ended = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, timeout=280)

    assert ended.returncode == 0, ended.stderr  # Any reply but 200 ends it.
    happened = json.loads(ended.stdout)
    assert happened["turns_under_load"] >= 12
    assert set(happened["routes"]) == {"moved"}
    assert max(happened["recomputed_shares"]) < 0.05
    assert happened["pool_tokens"] > 2400 * len(happened["routes"])
    assert happened["shared_files"] == []
