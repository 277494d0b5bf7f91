"""Makes LLVM's assembly of a TVM kernel fit for any assembler, and for a library without TVM."""

import re

_SECTION = re.compile(r"\s*\.(section\s|text\b|data\b|bss\b)")
_DEBUG_LINE = re.compile(r"\s*\.(file\s+\d|loc\s|cfi_sections|addrsig)")


def standalone(assembly: str, library: str, part: str) -> str:
    """Its functions start with `part`, and what it needs of TVM's runtime with `library`.

    The debug information goes, because GNU's assembler doesn't take LLVM's form of it.
    """
    lines, debug = [], False
    for line in assembly.splitlines():
        if _SECTION.match(line):
            debug = ".debug_" in line
        if not (debug or _DEBUG_LINE.match(line)):
            lines.append(line)
    text = re.sub(r"\b__tvm_ffi_", f"{part}_", "\n".join(lines))
    return re.sub(r"\b(?:__)?(TVM(?:Backend|FFI)\w+)", rf"{library}_\1", text) + "\n"
