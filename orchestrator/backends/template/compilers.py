"""The usual compiler of each language, and its command. No shell is involved."""

import functools
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from orchestrator.backends.cuda import ptxas
from orchestrator.backends.template import flags
from orchestrator.runtime.build import Build, Manifest
from orchestrator.util.devices import DeviceKind
from orchestrator.util.environment import copy_of_environment
from orchestrator.util.errors import StageError, Status

LIBRARY_FILE = "kernel.so"
# nvcc and hipcc pass their arguments to a shell of their own, which would act on these.
_SHELL_SIGNS = re.compile(r"""[$`"'\\;&|<>(){}*?!#~]""")


@dataclass(frozen=True)
class Language:
    """C++, CUDA or HIP, with the compilers that take it."""

    suffix: str
    compilers: tuple[str, ...]
    remedy: str  # Where none of them is found.

    @property
    def file(self) -> str:
        return f"profiler.{self.suffix}"


LANGUAGES: dict[DeviceKind, Language] = {
    "cpu": Language("cpp", ("g++", "clang++", "c++"), "install g++"),
    "cuda": Language("cu", ("nvcc",), "install the CUDA toolkit, and put nvcc on PATH"),
    "rocm": Language("hip", ("hipcc",), "install hipcc, libamdhip64-dev and rocm-device-libs"),
}
# What the commands need in their environment. Where there is an nvcc, hipcc would take that.
_ENVIRONMENT = {"hip": {"HIP_PLATFORM": "amd"}}
# Those of the caller's environment that change what a compiler reads.
_PATH_VARIABLES = "CPATH", "CPLUS_INCLUDE_PATH"
_VARIABLES = {*_PATH_VARIABLES, "LIBRARY_PATH", "NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS"}
_VARIABLES |= {"NVCC_CCBIN", "HIPCC_COMPILE_FLAGS_APPEND", "HIPCC_LINK_FLAGS_APPEND"}


@dataclass(frozen=True)
class Command:
    """A compiler with its arguments, for one target."""

    language: Language
    compiler: str | None  # The user's choice.
    arch: str
    flags: tuple[str, ...]  # The user's.

    def refusal(self) -> str | None:
        reasons = (refusal(self.language, flag, self.compiler) for flag in self.flags)
        return next(filter(None, reasons), None)

    def __str__(self) -> str:
        """For the profiler, as a user would type it."""
        settings = [f"{k}={v}" for k, v in _ENVIRONMENT.get(self.language.suffix, {}).items()]
        return shlex.join([*settings, *self.words, "-o", "profiler"])

    @property
    def words(self) -> tuple[str, ...]:
        return self._name, *self._arguments()

    @property
    def folders(self) -> list[str]:
        """The user's folders of headers."""
        return header_folders(self.flags)

    def build(self, source: str) -> Build:
        """The same file as a library, which leaves out its main function."""
        with self._folder_with(source) as folder:
            log = call(
                self.language, self.compiler, [*self._for_library(), "-o", LIBRARY_FILE], folder
            )
            files = {LIBRARY_FILE: Path(folder, LIBRARY_FILE).read_bytes()}
        files |= {self.language.file: source.encode(), "compiler.log": log.encode()}
        return Build(Manifest(LIBRARY_FILE, resources=ptxas.resources(log)), files)

    def files_read(self, source: str) -> list[str]:
        """What `build` will read, by the compiler's own list.

        A source that the preprocessor refuses may have no list. Nothing then shows when it is
        mended, so that failure is not one to cache.
        """
        compiler = _required(self.language, self.compiler)
        words = [word for word in self._for_library() if word not in ("-MD", "-MMD", "-MP")]
        # nvcc lists the files of the host's and the device's code at once, and hipcc those of one.
        sides = [[]] if self.language.suffix != "hip" else [["-w"], ["-w", "--cuda-device-only"]]
        paths: dict[str, None] = {}
        with self._folder_with(source) as folder:
            for side in sides:
                done = _run([compiler, *words, *side, "-M"], self.language, folder, subprocess.PIPE)
                if not (listed := prerequisites(os.fsdecode(done.stdout))):
                    log = done.stderr.decode(errors="replace")
                    raise _failure(self._name, done.returncode, log, transient=True)
                # The others are the source, and names that nvcc takes from #line.
                paths |= dict.fromkeys(filter(os.path.isabs, listed))
        return list(paths)

    def _for_library(self) -> list[str]:
        # Hidden, because many candidates with the same names are loaded into one process.
        shared = ["-fPIC", "-fvisibility=hidden"]
        if self.language.suffix == "cu":
            shared = ["-Xptxas=-v", *(f"-Xcompiler={flag}" for flag in shared)]
        return [*self._arguments(), "-DKERNELSWEEP_LIBRARY", "-shared", *shared]

    @contextmanager
    def _folder_with(self, source: str) -> Iterator[str]:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, self.language.file).write_text(source, encoding="utf-8")
            yield folder

    @property
    def _name(self) -> str:
        return name_of(self.language, self.compiler)

    def _arguments(self) -> list[str]:
        target = {
            "cpp": ["-fopenmp", "-ffp-contract=fast"],
            "cu": [f"-arch={self.arch}"],
            "hip": [f"--offload-arch={self.arch}"],
        }[self.language.suffix]
        if self.arch.startswith("x86-64"):
            target.append(f"-march={self.arch}")
        elif any(re.match("--?(arch|gpu-arch|gencode|generate-code)", flag) for flag in self.flags):
            target = []  # Such as sm_90a.
        # The user's flags come last, where they win, and where libraries must stand.
        return ["-O3", "-std=c++17", *target, self.language.file, *self.flags]


def name_of(language: Language, chosen: str | None) -> str:
    usual = language.compilers
    return chosen or next((name for name in usual if shutil.which(name)), usual[0])


def refusal(language: Language, flag: str, chosen: str | None = None) -> str | None:
    if language.suffix in ("cu", "hip") and (sign := _SHELL_SIGNS.search(flag)):
        return (
            f"{name_of(language, chosen)} would pass {flag} through a shell: do without {sign[0]}"
        )
    return None


def call(
    language: Language,
    chosen: str | None,
    words: Sequence[str],
    folder: str | Path,
    transient: bool = False,
) -> str:
    """The compiler's output. With `transient`, its failure is not one to cache."""
    done = _run([_required(language, chosen), *words], language, os.fspath(folder))
    log = done.stdout.decode(errors="replace")
    if done.returncode:
        raise _failure(name_of(language, chosen), done.returncode, log, transient)
    return log


def _required(language: Language, chosen: str | None) -> str:
    if not (found := find(language, chosen)):
        remedy = "correct the compiler's name" if chosen else language.remedy
        message = f"{name_of(language, chosen)} was not found: {remedy}"
        raise StageError(Status.UNSUPPORTED, message, transient=True)
    return found


def _failure(name: str, code: int, log: str, transient: bool) -> StageError:
    lines = [line.strip() for line in log.splitlines() if line.strip()]
    errors = (line for line in lines if re.search(r"error|fatal|undefined", line))
    cause = next(errors, lines[-1] if lines else f"it exited with code {code}")
    # The linker's search is in no list, so a library that it lacks may come unnoticed.
    passing = re.search("Killed|No space left|out of memory|cannot find|No such file", log)
    transient = transient or code < 0 or bool(passing)
    return StageError(Status.COMPILE_ERROR, f"{name}: {cause}", log, transient)


def find(language: Language, chosen: str | None = None) -> str | None:
    homes = os.environ.get("CUDA_HOME"), "/usr/local/cuda", os.environ.get("ROCM_PATH"), "/opt/rocm"
    path = os.pathsep.join([*os.get_exec_path(), *(f"{home}/bin" for home in homes if home)])
    names: Sequence[str] = [os.path.expanduser(chosen)] if chosen else language.compilers
    found = next(filter(None, (shutil.which(name, path=path) for name in names)), None)
    return found and os.path.abspath(found)


@functools.cache
def version(language: Language, chosen: str | None = None) -> str:
    if not (found := find(language, chosen)):
        return "absent"
    lines = _run([found, "--version"], language, None).stdout.decode(errors="replace").splitlines()
    numbered = [line for line in lines if re.search(r"\d\.\d", line)]
    return next((line for line in numbered if "HIP version" in line), "".join(numbered[:1]))


def environment() -> dict[str, str]:
    return {name: os.environ[name] for name in _VARIABLES if name in os.environ}


def header_folders(words: Sequence[str]) -> list[str]:
    """Those of these flags, and then those of the environment."""
    listed = (f for name in _PATH_VARIABLES for f in os.environ.get(name, "").split(os.pathsep))
    return [*flags.named(words, "folder"), *filter(os.path.isabs, listed)]


def prerequisites(rules: str) -> list[str]:
    """Of rules for make, as -M prints them."""
    lines = (line.partition(": ")[2] for line in rules.replace("\\\n", " ").split("\n"))
    words = re.findall(r"(?:\\[ \t]|[^ \t])+", " ".join(lines))
    return [re.sub(r"\\([ \t#:])|\$(\$)", r"\1\2", word) for word in words]


def _run(
    command: list[str], language: Language, folder: str | None, stderr: int = subprocess.STDOUT
) -> subprocess.CompletedProcess[bytes]:
    return subprocess.run(
        command,
        cwd=folder,
        env=copy_of_environment() | _ENVIRONMENT.get(language.suffix, {}) | {"LC_ALL": "C"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=stderr,
    )
