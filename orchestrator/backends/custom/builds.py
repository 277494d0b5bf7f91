"""Compiles one configuration of a user's C, C++ or CUDA file."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from orchestrator.backends.cuda import ptxas
from orchestrator.backends.custom import signature
from orchestrator.backends.custom.sources import FOLDER, Sources, functions_in
from orchestrator.backends.dependencies import Dependencies, file_digest
from orchestrator.backends.template import arguments, compilers, flags
from orchestrator.backends.template.compilers import Language
from orchestrator.kernels.common import hopper
from orchestrator.kernels.common.space import Params
from orchestrator.runtime.build import Build, Launch, Manifest
from orchestrator.runtime.library import ASSEMBLY_FILE, ENTRY
from orchestrator.util.errors import StageError, Status, UsageError
from orchestrator.util.files import write_files

LANGUAGES = {
    "c": Language("c", ("gcc", "clang", "cc"), "install gcc"),
    "cpp": compilers.LANGUAGES["cpu"],
    "cuda": compilers.LANGUAGES["cuda"],
}
_ENTRY_LINE = re.compile(r"^.*\bkernelsweep_entry = (\w+);\n", re.M)
_INTEGERS = {8: "char", 16: "short", 32: "int", 64: "long"}
_STDINT = "#pragma once\ntypedef unsigned long uintptr_t;\n" + "".join(
    f"typedef signed {name} int{bits}_t;\ntypedef unsigned {name} uint{bits}_t;\n"
    for bits, name in _INTEGERS.items()
)
# NVRTC has no headers of the C library, and has built in what kernels use of these.
_FOR_NVRTC = dict.fromkeys(("math.h", "stdio.h", "stdlib.h", "stddef.h", "assert.h"), "")
_FOR_NVRTC |= {"stdint.h": _STDINT, "float.h": "#include <cuda/std/cfloat>\n"}
_FOR_NVRTC |= {f"c{name[:-2]}": f"#include <{name}>\n" for name in _FOR_NVRTC}


@dataclass(frozen=True)
class Recipe:
    """All that one binary comes from."""

    language: str
    compiler: str | None  # The user's choice.
    sources: Sources
    kernel: str  # With the arguments of its template.
    macros: Params
    arch: str

    @property
    def main_file(self) -> str:
        return f"main.{LANGUAGES[self.language].suffix}"

    def dependencies(self) -> Dependencies:
        """The headers and libraries that a CPU's compiler takes from this node."""
        with self._folder() as (folder, _):
            self._run(folder, "-M", "-MF", "rules", self.main_file, transient=True)
            listed = os.fsdecode((folder / "rules").read_bytes())
        words = self.sources.flags
        paths = [
            *compilers.prerequisites(listed),
            *flags.named(words, "file"),
            *flags.libraries(words),
        ]
        files = {path: file_digest(path) for path in paths if os.path.isabs(path)}
        return Dependencies(files, frozenset(files))

    def build(self) -> Build:
        with self._folder() as (folder, kept):
            build = self._for_gpu(folder) if self.language == "cuda" else self._for_cpu(folder)
            kept[f"{FOLDER}/kernelsweep_{self.main_file}"] = (folder / self.main_file).read_bytes()
        return Build(build.manifest, build.files | kept)

    @contextmanager
    def _folder(self) -> Iterator[tuple[Path, dict[str, bytes]]]:
        """With the main file, which defines the parameters and includes the user's."""
        with tempfile.TemporaryDirectory() as name:
            folder, included = Path(name), f"#include <{self.sources.main}>\n"
            text = arguments.around(included, self.macros)
            (folder / self.main_file).write_bytes(os.fsencode(text))
            yield folder, self.sources.write(folder, self.macros)

    def _append(self, folder: Path, code: str) -> None:
        with (folder / self.main_file).open("a", encoding="utf-8") as file:
            file.write(code)

    def _for_cpu(self, folder: Path) -> Build:
        if self.language == "cpp":
            self._append(folder, signature.for_cpp(self.kernel))
        else:
            self._run(folder, "-E", "-P", self.main_file, "-o", "expanded")
            code = (folder / "expanded").read_text(encoding="latin-1")
            if not (found := next(functions_in(code, re.escape(self.kernel)), None)):
                raise UsageError(
                    f"{Path(self.sources.main).name} defines no function {self.kernel}"
                )
            self._append(folder, signature.for_c(self.kernel, found.parameters))
        log = self._run(folder, "-S", self.main_file, "-o", ASSEMBLY_FILE)
        library = compilers.LIBRARY_FILE
        log += self._run(folder, "-shared", "-Wl,-z,defs", ASSEMBLY_FILE, "-o", library, links=True)
        files = {name: (folder / name).read_bytes() for name in (ASSEMBLY_FILE, library)}
        return Build(
            Manifest(library, (Launch(ENTRY, ()),)), files | {"compiler.log": log.encode()}
        )

    def _for_gpu(self, folder: Path) -> Build:
        """NVRTC is several times as fast as nvcc, and refuses a file with the host's code."""
        self._append(folder, signature.for_cuda(self.kernel))
        arch = hopper.target(self.arch, *self.sources.codes())
        if self.compiler in (None, "nvrtc"):
            try:
                return self._by_nvrtc(folder, arch)
            except (StageError, ImportError) as error:
                if self.compiler or not compilers.find(LANGUAGES["cuda"]):
                    raise _with_remedy(error) from error
        return self._by_nvcc(folder, arch)

    def _by_nvrtc(self, folder: Path, arch: str) -> Build:
        from orchestrator.backends.cuda import nvrtc

        write_files(folder / "system", {name: text.encode() for name, text in _FOR_NVRTC.items()})
        # -O is for the host's compiler.
        own = [word for word in self.sources.flags if not re.fullmatch(r"-O\d", word)]
        words = flags.mapped(
            own, lambda kind, path: path if kind == "library" else str(folder / path)
        )
        options = "-default-device", f"-I{folder}", *words, f"-I{folder}/system"
        source = os.fsdecode((folder / self.main_file).read_bytes())
        try:
            build = nvrtc.compile_cuda(source, arch, options, self.kernel)
        except StageError as error:
            raise _without(f"{folder}/{FOLDER}/", error) from None
        return replace(build, files={k: v for k, v in build.files.items() if k != "kernel.cu"})

    def _by_nvcc(self, folder: Path, arch: str) -> Build:
        """The variable makes nvcc build the kernel, and shows its mangled name."""
        self._append(folder, f"__device__ void* kernelsweep_entry = (void*)&{self.kernel};\n")
        log = self._run(folder, f"-arch={arch}", "-ptx", self.main_file, "-o", "kernel.ptx")
        ptx = (folder / "kernel.ptx").read_text(encoding="latin-1")
        if not (entry := _ENTRY_LINE.search(ptx)) or f".entry {entry[1]}(" not in ptx:
            raise UsageError(f"{self.kernel} should be a __global__ function")
        (folder / "kernel.ptx").write_text(ptx.replace(entry[0], ""), encoding="latin-1")
        words = f"-arch={arch}", "-cubin", "-Xptxas=-v", "kernel.ptx", "-o", "kernel.cubin"
        log += self._run(folder, *words)
        files = {name: (folder / name).read_bytes() for name in ("kernel.ptx", "kernel.cubin")}
        manifest = Manifest("kernel.cubin", (Launch(entry[1], ()),), ptxas.resources(log))
        return Build(manifest, files | {"compiler.log": log.encode()})

    def _run(self, folder: Path, *words: str, links: bool = False, transient: bool = False) -> str:
        language = LANGUAGES[self.language]
        usual = ["-I.", "-O3", *["-std=c++17"] * (self.language != "c")]
        if self.language != "cuda":
            # Hidden, because many candidates with the same names are loaded into one process.
            usual += ["-fopenmp", "-ffp-contract=fast", "-fPIC", "-fvisibility=hidden"]
            usual += [f"-march={self.arch}"] * self.arch.startswith("x86-64")
        own = linker_flags(self.sources) if links else self.sources.flags
        own = tuple(word for word in own if links or not flags.named([word], "file"))
        try:
            return compilers.call(
                language, self.compiler, [*usual, *words, *own], folder, transient
            )
        except StageError as error:
            raise _without(f"./{FOLDER}/", error) from None


def linker_flags(sources: Sources) -> tuple[str, ...]:
    """The user's, with which a library is also found when the kernel is loaded."""
    words = sources.flags
    folders = flags.named(words, "library folder")
    paths = (word for folder in folders for word in (f"-L{folder}", "-Xlinker", f"-rpath={folder}"))
    libraries = (f"-l{name}" for name in (*flags.named(words, "library"), "m"))
    further = (word for word in words if word.startswith(("-Wl,", "-pthread", "-fopenmp", "-fsan")))
    return *flags.named(words, "file"), *paths, *further, *libraries


def _without(folder: str, error: StageError) -> StageError:
    """The user knows the files by their own names."""
    failure = error.failure
    message, log = (text.replace(folder, "") for text in (failure.message, failure.log))
    return StageError(failure.status, message, log, failure.transient)


def _with_remedy(error: StageError | ImportError) -> StageError:
    if isinstance(error, ImportError):
        message = "CUDA needs kernelsweep's cuda extra, or nvcc on PATH"
        return StageError(Status.UNSUPPORTED, message, transient=True)
    if "cannot open source file" not in str(error) and "host" not in str(error):
        return error
    message = f"{error}. For the host's code and headers, put nvcc on PATH"
    return StageError(Status.COMPILE_ERROR, message, error.failure.log, transient=True)
