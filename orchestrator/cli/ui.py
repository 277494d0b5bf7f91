"""`kernelsweep ui`: opens MLflow's UI on a workdir's runs, at the table of one sweep."""

import argparse
import contextlib
import os
import sys
import webbrowser
from pathlib import Path

from orchestrator.cli import parsed
from orchestrator.tracking import location, sweeps, view
from orchestrator.tracking.reader import open_reader
from orchestrator.tracking.ui import USUAL_PORT, Server, free_port


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="kernelsweep ui", description=__doc__)
    add = parser.add_argument
    add("sweep", nargs="?", metavar="SWEEP", help=sweeps.HELP)
    add("--port", type=int, help=f"on loopback; by default {USUAL_PORT}, or else a free one")
    add("--no-browser", action="store_true", help="only print the address")
    options = parsed(parser, arguments)
    workdir, name = Path(options.workdir), options.sweep
    if name and Path(name).expanduser().exists():
        sweep = sweeps.find_sweep(name, workdir)
        runs = (row["run_id"] for row in sweep.rows if row["run_id"])
        workdir, name = sweep.workdir, sweep.run_id or next(runs, name)
    with contextlib.ExitStack() as stack, contextlib.suppress(KeyboardInterrupt):
        with open_reader(workdir, for_ui=True) as reader:
            if location.is_server(reader.uri):
                server, address = None, location.address_of(reader.uri)
            else:  # It starts while we read.
                port = stack.enter_context(free_port(options.port))
                server = stack.enter_context(Server(reader.uri, port))
                address = server.address
            address += view.prepare(reader, name)
        if reader.why_copied:
            print(
                f"warning: {reader.place} {reader.why_copied}, so this shows a copy of it: "
                "later runs don't appear, and edits are not kept",
                file=sys.stderr,
            )
        if server:
            server.wait_for_answer()
        print(f"MLflow:  {address}" + "\nCtrl-C ends it." * bool(server), flush=True)
        has_screen = os.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY", "BROWSER"}
        if has_screen and not options.no_browser:
            webbrowser.open(address)  # Without a screen, a text browser would take the terminal.
        if server:
            server.wait_for_end()
