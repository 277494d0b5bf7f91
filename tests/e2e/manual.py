"""The commands and the Python of the docs, as a reader would type them in a checkout."""

import re
import shlex
from dataclasses import dataclass

import numpy as np
from safetensors.numpy import save_file

from tests.e2e.project import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
COMMANDS = "kernelsweep", "scripts/run"


@dataclass(frozen=True)
class Step:
    language: str
    text: str

    @property
    def words(self):
        return shlex.split(self.text, comments=True)

    @property
    def environment(self):
        return dict(word.split("=", 1) for word in self.words if re.match("[A-Z_]+=", word))

    @property
    def arguments(self):
        """Of our command, or None for another."""
        words = self.words[len(self.environment) :] if self.language == "sh" else [None]
        return words[1:] if words[0] in COMMANDS else None

    @property
    def is_sweep(self):
        return any("=" in word for word in self.arguments or ()) and not self.is_subcommand

    @property
    def is_subcommand(self):
        return bool(self.arguments) and self.arguments[0].isalpha()

    @property
    def is_for_a_cpu(self):
        return not re.search("# on a GPU|cluster=ray|kernelsweep node", self.text)


def steps(page):
    for language, text in re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(), re.M | re.S):
        lines = text.replace("\\\n", " ").splitlines() if language == "sh" else [text]
        yield from (Step(language, line) for line in lines if line.strip())


def furnish(folder):
    """With the files that the docs' commands name."""
    (folder / "examples").symlink_to(ROOT / "examples")
    (folder / "layer3.smtx").write_text("32, 32, 2\n0" + " 1" * 16 + " 2" * 16 + "\n3 20\n")
    (folder / "graph.mtx").write_text(
        "%%MatrixMarket matrix coordinate pattern general\n9 9 1\n2 3\n"
    )
    save_file({"h.0.mlp.weight": np.eye(8, dtype=np.float32)}, folder / "model.safetensors")
    (folder / "ds_config.json").write_text('{"sparse_attention": {"mode": "fixed", "block": 16}}')
    (rules,) = (step for step in steps(ROOT / "docs/masks.md") if "# rules.py" in step.text)
    (folder / "rules.py").write_text(rules.text)
