"""The base of everything that a config can name with `_target_`."""

import inspect
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from orchestrator.keys import code_digest, digest


class Settings(BaseModel):
    """A frozen record whose fields are config keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False)


class Component(Settings):
    """Settings with behaviour. Editing its code changes its key, as changing a field does."""

    def __hash__(self) -> int:
        return hash(self.model_dump_json())  # Pydantic's own fails on a field that is a list.

    def files(self) -> list[Path]:
        """The files and folders that decide what it does. Extend this if it reads others."""
        classes = [cls for cls in type(self).__mro__ if issubclass(cls, Component)]
        return [Path(inspect.getfile(cls)) for cls in classes if cls is not Component]

    @property
    def key(self) -> str:
        fields = self.model_dump(mode="json")
        return digest(type(self).__qualname__, fields, code_digest(self.files()))
