"""The far side of the drop-in's tests: a process that evaluates one expression for each line of input."""

import ast
import os
import subprocess
import sys
from importlib import import_module

import numpy as np

POOL_BYTES = 1 << 20
# The same suite runs on the published package with KVFERRY_TEST_ENGINE=mooncake.engine.
MODULE = os.environ.get("KVFERRY_TEST_ENGINE", "kvferry.mooncake")


def pattern(seed, size=POOL_BYTES):
    return np.random.default_rng(seed).integers(1, 256, size, dtype=np.uint8)


def start_engine(host="127.0.0.1", module=MODULE):
    engine = import_module(module).TransferEngine()
    assert engine.initialize(host, "P2PHANDSHAKE", "rdma", "") == 0
    return engine


class Target:
    def __init__(self, host="127.0.0.1", module=MODULE, **variables):
        self.process = subprocess.Popen(
            [sys.executable, __file__, host, module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | variables,
            text=True,
        )
        self.port = self("engine.get_rpc_port()")
        self.session = f"{host}:{self.port}"
        self.base = self("base")

    def __call__(self, expression):
        print(expression, file=self.process.stdin, flush=True)
        return ast.literal_eval(self.process.stdout.readline())

    def pool(self):
        return np.frombuffer(self("pool.tobytes()"), np.uint8)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()


if __name__ == "__main__":
    engine = start_engine(*sys.argv[1:])
    pool = np.zeros(POOL_BYTES, np.uint8)
    base = pool.ctypes.data
    assert engine.register_memory(base, POOL_BYTES) == 0
    for line in sys.stdin:
        print(repr(eval(line)), flush=True)
