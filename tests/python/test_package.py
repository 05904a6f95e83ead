import subprocess
import sys

import kvferry


def test_the_package_carries_the_command() -> None:
    printed = subprocess.check_output([sys.executable, "-m", "kvferry", "--version"], text=True, timeout=60)
    assert kvferry.__version__ in printed
