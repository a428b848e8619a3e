import os
import sys

from sooner.parallel.rendezvous import open_local
from support.forked import Forked


def torchrun(*arguments):
    """The keywords for `subprocess` that start two ranks on the loopback interface."""
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    return {
        "args": [*launch, "--nproc-per-node=2", *map(str, arguments)],
        "env": os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
    }


def run_as_torchrun_would(module, *arguments):
    """The statuses of two forked ranks, which get torchrun's variables and a store like its own."""
    store = open_local()
    env = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "GLOO_SOCKET_IFNAME": "lo"}
    env |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "TORCHELASTIC_USE_AGENT_STORE": "True"}
    first, second = (Forked(module, arguments, env | {"RANK": rank, "LOCAL_RANK": rank}) for rank in "01")
    if first.wait():
        second.kill()
    return [first.wait(), second.wait()]
