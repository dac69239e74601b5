"""A command that is killed just before it puts a file in place."""

import os
import signal
import subprocess
import sys
from itertools import count
from pathlib import Path

import toy

from isri.cli import main


def at_write(number, *words):
    ran = subprocess.run([sys.executable, __file__, str(number), *words], capture_output=True, text=True)
    assert ran.returncode == -signal.SIGKILL, ran.stderr


if __name__ == "__main__":
    writes, replace = count(1), Path.replace

    def dying(partial, path):
        if next(writes) == int(sys.argv[1]):
            os.kill(os.getpid(), signal.SIGKILL)
        return replace(partial, path)

    toy.hurry(setattr)
    Path.replace = dying
    main(sys.argv[2:])
