"""The commands and the Python of the docs, as a reader would type them in a checkout.

An example is a line of an `sh` block, or a `python` block. A `py` block is a fragment, and a
`console` block shows output: neither is run.
"""

import re
import shlex
import shutil
from dataclasses import dataclass

import numpy as np
from safetensors.numpy import save_file

from tests.e2e.project import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
COMMANDS = "kernelsweep", "scripts/run"
# By what an example contains: why it is not run.
LEFT_OUT = {
    "# on a GPU": "it needs a GPU",
    "cluster=ray|kernelsweep node|RAY_AUTH_TOKEN": "it needs a cluster",
    r"^(scripts/(test|setup)|pip|uv|git)\b": "it installs or tests kernelsweep",
}
# By what an example contains: the program without which it is not run.
PROGRAMS = {"device=rocm": "hipcc", "^make ": "make"}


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
    def why_left_out(self):
        missing = {k: f"it needs {name}" for k, name in PROGRAMS.items() if not shutil.which(name)}
        reasons = (LEFT_OUT | missing).items()
        return next((why for pattern, why in reasons if re.search(pattern, self.text)), None)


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


def furnish_model(folder):
    """A small Llama with random weights. transformers takes a folder before the hub's model."""
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({"[PAD]": 0, "[UNK]": 1, "A": 2, "It": 3}, "[UNK]"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]")
    sizes = {"hidden_size": 128, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=4, num_hidden_layers=2, **sizes)
    for part in (tokenizer, transformers.LlamaForCausalLM(config)):
        part.save_pretrained(folder / "HuggingFaceTB/SmolLM2-135M-Instruct")
