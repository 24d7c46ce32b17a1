"""What the checks in this folder share."""

import subprocess
import time
from collections.abc import Callable, Mapping
from pathlib import Path

DEPLOY = Path(__file__).resolve().parents[1]


def attempt(
    *command: str | Path, stdin: str = "", env: Mapping[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    """Runs a command that may fail."""
    return subprocess.run(command, input=stdin, env=env, text=True, capture_output=True, check=False, timeout=600)


def run(*command: str | Path, stdin: str = "", env: Mapping[str, str] | None = None) -> str:
    """Runs a command that must succeed, and returns what it printed."""
    done = attempt(*command, stdin=stdin, env=env)
    assert done.returncode == 0, f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}"
    return done.stdout.strip()


def until(what: str, holds: Callable[[], bool]) -> None:
    """Polls, with a limit that only a fault reaches."""
    deadline = time.monotonic() + 180
    while not holds():
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.25)


def passed(what: str) -> None:
    print(f"ok: {what}", flush=True)
