"""Which code made a run."""

import contextlib
import json
import platform
import subprocess
from importlib import metadata

from orchestrator.util.devices import version
from orchestrator.util.keys import PACKAGE


def provenance() -> dict[str, str]:
    packages = ("kernelsweep", "ray", "hydra-core", "mlflow")
    tags = {f"version.{name}": version(name) for name in packages}
    return tags | {"version.python": platform.python_version()} | _commit()


def _commit() -> dict[str, str]:
    """From the checkout, or from pip's record of an install from git. A wheel has none."""
    if (PACKAGE.parent / ".git").exists():
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            return {
                "mlflow.source.git.commit": _git("rev-parse", "HEAD"),
                "git.dirty": str(bool(_git("status", "--porcelain"))).lower(),
            }
    with contextlib.suppress(metadata.PackageNotFoundError, KeyError):
        origin = json.loads(
            metadata.distribution("kernelsweep").read_text("direct_url.json") or "{}"
        )
        return {"mlflow.source.git.commit": origin["vcs_info"]["commit_id"]}
    return {}


def _git(*arguments: str) -> str:
    command = ["git", "--no-optional-locks", "-C", str(PACKAGE.parent), *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
