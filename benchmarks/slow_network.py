"""Runs ranks on this machine as if on several hosts, with a slow network between them.

It needs Linux, root, and `ip` and `tc` from iproute2. Each rank gets a network namespace and one link to a bridge, on
which traffic to and from other hosts is held to a rate. Nothing leads out of these namespaces.
"""

import os
import re
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack

LINK = "link"
_TO_OTHER_HOSTS = "1:1"


def run_ranks(command: Sequence[str], hosts: int, ranks_per_host: int, mbit: float) -> None:
    """Each rank's command gets `RANK`, `WORLD_SIZE` and `INIT_METHOD`. If one fails, the others are stopped."""
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        bridge, ranks = _namespace("bridge", stack), []
        _call(f"ip -n {bridge} link add name switch up type bridge")
        for rank in range(hosts * ranks_per_host):
            own, port, host = _namespace(str(rank), stack), f"port{rank}", f"10.0.{rank // ranks_per_host}"
            _call(f"ip -n {own} link add name {LINK} mtu 9000 up type veth peer name {port} mtu 9000 netns {bridge}")
            _call(f"ip -n {own} address add {host}.{rank % ranks_per_host + 1}/16 dev {LINK}")
            _call(f"ip -n {own} link set dev lo up")
            _call(f"ip -n {bridge} link set dev {port} master switch up")
            _limit(own, LINK, mbit, unless=f"dst {host}.0/24")
            _limit(bridge, port, mbit, unless=f"src {host}.0/24")
            settings = {"RANK": rank, "WORLD_SIZE": hosts * ranks_per_host, "INIT_METHOD": f"file://{folder}/store"}
            settings |= {"GLOO_SOCKET_IFNAME": LINK, "OMP_NUM_THREADS": 1}
            environment = os.environ | {key: str(value) for key, value in settings.items()}
            ranks.append(stack.enter_context(subprocess.Popen(["ip", "netns", "exec", own, *command], env=environment)))
            stack.callback(ranks[-1].kill)
        while (codes := {rank.poll() for rank in ranks}) != {0}:
            if codes - {0, None}:
                raise SystemExit("a rank failed")
            time.sleep(0.5)


def bytes_to_other_hosts() -> int:
    """What the calling rank has sent so far, with TCP's headers and acknowledgements."""
    [sent] = re.findall(r"Sent (\d+) bytes", _call(f"tc -s class show dev {LINK} classid {_TO_OTHER_HOSTS}"))
    return int(sent)


def _namespace(suffix: str, stack: ExitStack) -> str:
    name = f"optplan-{os.getpid()}-{suffix}"
    _call(f"ip netns add {name}")
    stack.callback(_call, f"ip netns delete {name}")
    return name


def _limit(namespace: str, device: str, mbit: float, unless: str) -> None:
    """The queue is long enough that no packet is dropped. Class 1:0 is HTB's way past all limits."""
    tc, rate = f"tc -n {namespace}", f"rate {mbit}mbit burst 64k cburst 64k quantum 65536"
    _call(f"{tc} qdisc add dev {device} root handle 1: htb default 1")
    _call(f"{tc} class add dev {device} parent 1: classid {_TO_OTHER_HOSTS} htb {rate}")
    _call(f"{tc} qdisc add dev {device} parent {_TO_OTHER_HOSTS} pfifo limit 100000")
    _call(f"{tc} filter add dev {device} parent 1: protocol ip u32 match ip {unless} flowid 1:0")


def _call(command: str) -> str:
    return subprocess.run(command.split(), check=True, stdout=subprocess.PIPE, text=True).stdout
