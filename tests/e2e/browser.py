"""Chromium, which can reach loopback alone, and `kernelsweep ui` for it."""

import contextlib
import os
import shutil
import subprocess
import sys

import psutil
import pytest

from tests.e2e.project import ROOT
from tests.support import is_alive, wait_for

# MLflow opens its assistant over a third of the page on a first visit.
VISITED = "try { localStorage['mlflow.assistant.fab.autoOpenedOnFirstLoad_v1'] = true } catch {}"


@contextlib.contextmanager
def chromium(width=1400, height=800):
    api = pytest.importorskip("playwright.sync_api")
    if not (program := os.environ.get("CHROMIUM") or shutil.which("chromium")):
        pytest.skip("no chromium on PATH, and CHROMIUM is not set")
    with api.sync_playwright() as driver:
        rules = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        opened = driver.chromium.launch(executable_path=program, args=[rules])
        page, errors = opened.new_page(viewport={"width": width, "height": height}), []
        page.set_default_timeout(90_000)
        page.add_init_script(VISITED)
        page.on("pageerror", errors.append)
        yield page
        assert errors == []


@contextlib.contextmanager
def ui(folder, *arguments, under=()):
    """Its address. Ending the command must end its server."""
    command = [*under, sys.executable, ROOT / "run.py", "ui", "--no-browser", "--port=0"]
    command += arguments
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().split()[1]
            family = psutil.Process(process.pid).children(recursive=True)
            sockets = [s for one in family for s in one.net_connections() if s.status == "LISTEN"]
            assert {s.laddr.ip for s in sockets} == {"127.0.0.1"}
        finally:
            process.terminate()
    assert process.returncode == 0
    wait_for(lambda: not any(is_alive(one.pid) for one in family), 20)
