"""Starting two ranks, over gloo on loopback."""

import os
import socket
import subprocess
import sys

from tests.helpers import ROOT


def torchrun(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    return subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *launch, "-m", *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | loopback | {"PYTHONPATH": str(ROOT / "scripts" / "checks")},
        capture_output=True,
        text=True,
        timeout=300,
    )
