"""Running a program as two ranks that meet through a file and talk over loopback."""

import os
import socket
import subprocess
import sys

from tests.support import ROOT

LOOPBACK = socket.if_indextoname(1)
ENVIRONMENT = os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK, "TP_SOCKET_IFNAME": LOOPBACK}


def run_ranks(program, folder):
    command = [sys.executable, str(ROOT / "tests" / "programs" / program), str(folder)]
    ranks = [subprocess.Popen([*command, str(rank)], env=ENVIRONMENT) for rank in (0, 1)]
    try:
        assert [rank.wait(240) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
