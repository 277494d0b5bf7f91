"""The usual compiler of each language, and its command. No shell is involved."""

import functools
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from orchestrator.backends.base import Build, Manifest
from orchestrator.backends.cuda import ptxas
from orchestrator.devices import DeviceKind
from orchestrator.errors import StageError, Status

LIBRARY_FILE = "kernel.so"
# nvcc and hipcc hand their arguments to a shell of their own, which would act on these.
_SHELL_SIGNS = re.compile(r"""[$`"'\\;&|<>(){}*?!#~]""")


@dataclass(frozen=True)
class Language:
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


@dataclass(frozen=True)
class Command:
    language: Language
    compiler: str | None  # The user's choice.
    arch: str
    flags: tuple[str, ...]  # The user's.

    def refusal(self) -> str | None:
        for flag in self.flags if self.language.suffix != "cpp" else ():
            if sign := _SHELL_SIGNS.search(flag):
                return f"{self._name} would pass {flag} through a shell: do without {sign[0]}"
        return None

    def __str__(self) -> str:
        """For the profiler, as a user would type it."""
        settings = [f"{k}={v}" for k, v in _ENVIRONMENT.get(self.language.suffix, {}).items()]
        return shlex.join([*settings, *self.words, "-o", "profiler"])

    @property
    def words(self) -> tuple[str, ...]:
        return self._name, *self._arguments()

    def build(self, source: str) -> Build:
        """The same file as a library, which leaves out its main function."""
        language, found = self.language, find(self.language, self.compiler)
        if not found:
            remedy = "correct backend.compiler" if self.compiler else language.remedy
            raise StageError(
                Status.UNSUPPORTED, f"{self._name} was not found: {remedy}", transient=True
            )
        # Hidden, because many candidates with the same names are loaded into one process.
        shared = ["-fPIC", "-fvisibility=hidden"]
        if language.suffix == "cu":
            shared = ["-Xptxas=-v", *(f"-Xcompiler={flag}" for flag in shared)]
        arguments = [*self._arguments(), "-DKERNELSWEEP_LIBRARY", "-shared", *shared]
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, language.file).write_text(source, encoding="utf-8")
            code, log = _run([found, *arguments, "-o", LIBRARY_FILE], language, folder)
            if code:
                lines = [line.strip() for line in log.splitlines() if line.strip()]
                errors = (line for line in lines if re.search(r"error|fatal|undefined", line))
                cause = next(errors, lines[-1] if lines else f"it exited with code {code}")
                killed = code < 0 or bool(re.search("Killed|No space left|out of memory", log))
                raise StageError(Status.COMPILE_ERROR, f"{self._name}: {cause}", log, killed)
            library = Path(folder, LIBRARY_FILE).read_bytes()
        files = {
            language.file: source.encode(),
            LIBRARY_FILE: library,
            "compiler.log": log.encode(),
        }
        return Build(Manifest(LIBRARY_FILE, resources=ptxas.resources(log)), files)

    @property
    def _name(self) -> str:
        usual = self.language.compilers
        return self.compiler or next((name for name in usual if shutil.which(name)), usual[0])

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
    lines = _run([found, "--version"], language, None)[1].splitlines()
    numbered = [line for line in lines if re.search(r"\d\.\d", line)]
    return next((line for line in numbered if "HIP version" in line), "".join(numbered[:1]))


def _run(command: list[str], language: Language, folder: str | None) -> tuple[int, str]:
    done = subprocess.run(
        command,
        cwd=folder,
        env=os.environ | _ENVIRONMENT.get(language.suffix, {}) | {"LC_ALL": "C"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        check=False,
    )
    return done.returncode, done.stdout.decode(errors="replace")
