import json
import os
import subprocess
import sysconfig
from pathlib import Path


class Terminal:
    """The installed command, run from outside the checkout with one home for all these tests."""

    program = Path(sysconfig.get_path("scripts"), "freshrank")

    def __init__(self, home):
        self.home = home
        self.environment = os.environ | {"FRESHRANK_HOME": str(home)}

    def __call__(self, *arguments, expect=0, **variables):
        command = [self.program, *map(str, arguments)]
        done = subprocess.run(command, env=self.environment | variables, cwd=self.home, capture_output=True, text=True)
        assert done.returncode == expect, done.stdout + done.stderr
        assert "Traceback" not in done.stdout + done.stderr
        return done

    def status(self, spec):
        return json.loads(self("status", spec, "--json").stdout)
