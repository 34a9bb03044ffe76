"""Runs the `symmcomm` command in processes forked from one that has imported torch, which saves seconds."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from tests.ranks import PATIENCE_S, ROOT, environment


def until(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value


def session_members(session):
    """The live processes of a session, including those whose parent is gone."""
    members = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            state, _, _, its_session = stat.read_text().rpartition(")")[2].split()[:4]
            if int(its_session) == session and state != "Z":
                members.append(int(stat.parent.name))
    return members


class Server:
    def __init__(self, kind):
        self.process = subprocess.Popen(
            [sys.executable, "-m", "tests.cli.server"],
            cwd=ROOT,
            env=environment(kind),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def ask(self, **request):
        print(json.dumps(request), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())


class Command:
    """One run, in a session of its own. `before` names a function of server.py that runs first."""

    def __init__(self, server, folder, line, variables=None, before=None, terminal=None):
        self._server, self.status = server, None
        self._files = [terminal or str(folder / name) for name in ("stdout", "stderr")]
        for name in ("stdout", "stderr"):
            (folder / name).touch()
        self.pid = server.ask(argv=line.split(), variables=variables or {}, files=self._files, before=before)

    @property
    def out(self):
        return Path(self._files[0]).read_text()

    @property
    def err(self):
        return Path(self._files[1]).read_text()

    @property
    def rows(self):
        return [line.split() for line in self.out.splitlines() if not line.startswith("#")]

    def _finished(self):
        if self.status is None:
            self.status = self._server.ask(poll=self.pid)
        return self.status is not None

    def wait(self, status=0):
        until(self._finished)
        assert self.status == status, f"exit status {self.status}\n{self.out}\n{self.err}"
        return self

    def kill(self):
        if not self._finished():
            os.killpg(self.pid, signal.SIGKILL)
            until(self._finished)
