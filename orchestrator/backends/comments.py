"""Puts a user's text into the comments of generated Python, C and CUDA."""

import re


def one_line(text: object) -> str:
    """What may follow `#` or `//`. Line ends and other control characters are spelled out."""
    line = "".join(c if c.isprintable() or c == "\t" else ascii(c)[1:-1] for c in str(text))
    # In C, a backslash at the end would pull in the next line, and so would its trigraph.
    return re.sub(r"(\\|\?\?/)$", r"\1 .", line.rstrip())
