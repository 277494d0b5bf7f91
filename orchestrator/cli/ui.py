"""`kernelsweep ui`: opens MLflow's UI on a workdir's runs, at the table of one sweep."""

import argparse
import contextlib
import os
import sys
import webbrowser
from pathlib import Path

from orchestrator.cli import parsed
from orchestrator.tracking import location, records, sweeps, ui
from orchestrator.tracking.reader import Reader, open_reader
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
        with open_reader(workdir) as reader:
            if location.is_server(reader.uri):
                server, address = None, location.address_of(reader.uri)
            else:  # It starts while we read.
                server = stack.enter_context(Server(reader.uri, free_port(options.port)))
                address = server.address
            address += _place(reader, name)
        if reader.is_copy:
            print(
                f"warning: {reader.place} is from an earlier MLflow, so this shows a copy of it: "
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


def _place(reader: Reader, name: str | None) -> str:
    if not (name or reader.sweeps()):
        return "/"
    parent = sweeps.parent_named(reader, name or "latest")
    info = parent.info
    child = next(reader.children(parent, page=1), None)
    swept = records.swept_keys(parent.data.params)
    metrics = child.data.metrics if child else {}
    axes = {key: key in metrics for key in swept} or dict.fromkeys(("op", "mask"), False)
    table = f"/#/experiments/{info.experiment_id}/runs?workflowType=machine_learning"
    if not reader.tag_experiment(
        info.experiment_id, ui.TAG, ui.view_of(info.run_name, info.run_id, axes)
    ):
        return table
    return f"{table}&viewStateShareKey={ui.KEY}"
