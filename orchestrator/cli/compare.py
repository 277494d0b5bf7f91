"""`kernelsweep compare`: which points of sweep B are faster or slower than in sweep A."""

import argparse
import json
import math
import sys
from pathlib import Path

from orchestrator.cli import parsed
from orchestrator.report.compare import output
from orchestrator.report.compare.differences import differences
from orchestrator.report.compare.matching import matched
from orchestrator.report.compare.verdicts import judged, noise_of
from orchestrator.tracking import sweeps


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="kernelsweep compare", description=__doc__)
    add = parser.add_argument
    add("a", metavar="A", help=sweeps.HELP)
    add("b", metavar="B", help="the same, for the new one")
    add("--threshold", type=_share, default=0.05, metavar="5%", help="a larger slowdown fails")
    add("--noise", type=_share, metavar="N%", help="between runs, in place of the estimate")
    add(
        "--ignore", action="append", default=[], metavar="KEY", help="pair points that differ in it"
    )
    add("--format", choices=["table", "markdown", "json"], default="table")
    add("--diff", action="store_true", help="show how the kernels' sources differ")
    options = parsed(parser, arguments)
    a, b = (sweeps.find_sweep(name, Path(options.workdir)) for name in (options.a, options.b))
    pairs = matched(a, b, options.ignore)
    noise = noise_of(pairs) if options.noise is None else options.noise
    verdicts = [judged(pair, noise, options.threshold) for pair in pairs]
    order = sorted(range(len(pairs)), key=lambda place: output.WORDS.index(verdicts[place].word))
    others = differences(a, b, pairs, order)
    found = output.comparison((a, b), verdicts, others, noise, options.threshold)
    if options.format == "json":
        print(json.dumps(found, indent=1))
    else:
        as_text = output.as_table if options.format == "table" else output.as_markdown
        print(as_text(found, options.diff))
    sys.exit(1 if found["regressions"] else 0)


def _share(text: str) -> float:
    """A bare 5 could mean either, so it is refused."""
    try:
        value = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        value = math.nan
    if not 0 <= value < (math.inf if text.endswith("%") else 1):
        raise argparse.ArgumentTypeError(f"{text}: expected a share such as 5% or 0.05")
    return value
