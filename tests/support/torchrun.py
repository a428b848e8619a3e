import os
import sys


def torchrun(*arguments):
    """The keywords for `subprocess` that start two ranks on the loopback interface."""
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    return {
        "args": [*launch, "--nproc-per-node=2", *map(str, arguments)],
        "env": os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
    }
