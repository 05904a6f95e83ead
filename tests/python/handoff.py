"""What the tests of `import kvferry` share."""

import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np

PATIENCE = 60


def noise(shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).integers(1, 100, shape).astype(dtype)


def settle_until_ended(receiver):
    """Gives what landed, items or layers, and the first request to end."""
    landed = []
    while True:
        assert receiver.wait(PATIENCE)
        more, ended = receiver.settle()
        landed += more
        if ended:
            return landed, ended[0]


def concluded(sender):
    assert sender.wait(PATIENCE)
    (room,) = sender.concluded()
    return room


def on_each_rank(work, size=2):
    with ThreadPoolExecutor(size) as threads:
        return list(threads.map(work, range(size)))


def python(source, *arguments):
    return [sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)]


def run_python(source, *arguments):
    """Gives what it printed. It must end well, and say nothing on stderr."""
    done = subprocess.run(python(source, *arguments), capture_output=True, text=True, timeout=PATIENCE)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout
