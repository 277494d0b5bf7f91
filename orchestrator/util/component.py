"""The base of everything that a config can name with `_target_`."""

import re
import weakref
from pathlib import Path
from typing import ClassVar

from pydantic import BaseModel, ConfigDict, ValidationError

from orchestrator.util.keys import PACKAGE, code_digest, digest
from orchestrator.util.user_modules import UserModule, imported_by

_KEYS: dict[int, str] = {}  # Not on the components, since a changed copy would take its along.


class Settings(BaseModel):
    """A frozen record whose fields are config keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False)


class Component(Settings):
    """Settings with behaviour. Editing its code changes its key, as changing a field does."""

    # The key of a built-in one covers its own folder of the package, and these.
    reads: ClassVar[tuple[str, ...]] = ()

    def __hash__(self) -> int:
        return hash(self.model_dump_json())  # Pydantic's own fails on a field that is a list.

    def files(self) -> list[Path]:
        """The files and folders that decide what it does. Extend this if it reads others."""
        homes = (cls.__module__.partition(".") for cls in _classes(self))
        folders = {inner.partition(".")[0] for top, _, inner in homes if top == PACKAGE.name}
        own = [PACKAGE / folder for folder in sorted(folders.union(self.reads))]
        return own + [module.file for module in self.user_modules() if module.file]

    def user_modules(self) -> list[UserModule]:
        """Those that define its class, and the user's modules that they import."""
        return [module for cls in _classes(self) for module in imported_by(cls.__module__)]

    @property
    def key(self) -> str:
        if id(self) not in _KEYS:
            parts = type(self).__qualname__, self.key_fields(), code_digest(self.files())
            _KEYS[id(self)] = digest(*parts)
            weakref.finalize(self, _KEYS.pop, id(self), None)
        return _KEYS[id(self)]

    def key_fields(self) -> dict[str, object]:
        """What its fields stand for."""
        return self.model_dump(mode="json")


def _classes(component: Component) -> list[type]:
    """Its class, and its bases below Component."""
    bases = type(component).__mro__
    return [cls for cls in bases if issubclass(cls, Component) and cls is not Component]


def of_validation(error: ValidationError, prefix: str = "") -> str:
    """The first complaint, as one line in the user's terms."""
    first = error.errors()[0]
    # Of a key that takes several forms, pydantic reports each, and adds the form to its place.
    forms = [e for e in error.errors() if len(e["loc"]) > 1 and e["loc"][0] == first["loc"][0]]
    if len(forms) > 1 and not any(re.fullmatch(r"\w+", str(e["loc"][1])) for e in forms[-1:]):
        given = next((e["input"] for e in forms if len(e["loc"]) == 2), first["input"])
        expected = dict.fromkeys(
            e["msg"].partition("should ")[2].replace(" after validation", "") for e in forms
        )
        return f"{prefix}{first['loc'][0]}={given}: should {', or '.join(expected)}"
    key = (prefix + ".".join(map(str, first["loc"]))).rstrip(".")
    if first["type"] == "value_error":
        return f"{key}: {first['ctx']['error']}"
    if first["type"] == "extra_forbidden":
        return f"unknown key {key}"
    if first["type"] == "missing":
        return f"{key} is missing"
    return f"{key}={first['input']}: {first['msg'].replace('Input should', 'should')}"
