"""What the subcommands share."""

import argparse
import re


def parsed(parser: argparse.ArgumentParser, arguments: list[str]) -> argparse.Namespace:
    """Each takes the workdir, also as a sweep spells it."""
    parser.add_argument("--workdir", default=".", help="the folder with mlflow.db and the cache")
    return parser.parse_args([re.sub("^workdir=", "--workdir=", a) for a in arguments])
