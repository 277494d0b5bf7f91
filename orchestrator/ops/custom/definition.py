"""What `orchestrator.tune` is given, in the place of a file."""

import functools
import pickle
import re
import uuid
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from orchestrator.ops.user import KernelFile
from orchestrator.util.attachments import Attachment
from orchestrator.util.caches import per_sweep
from orchestrator.util.callables import Pickled, Unkeyed
from orchestrator.util.errors import UsageError

# A file's constants are keywords of the call.
_CONSTANT = re.compile(r"\b(NAME|OUTPUTS|UPDATES|SCRATCH|SPACE|SIZES|FLAGS|COMPILER|TOLERANCE)\b")


class SourcePath(Unkeyed):
    """A file counts by its content, and not by its place."""

    def __fspath__(self) -> str:
        return str(self.value)


@dataclass(frozen=True)
class Definition(KernelFile):
    """It has the names that a file would. Its `source` is only their key."""

    attachment: Attachment = field(kw_only=True)

    @staticmethod
    @per_sweep
    def of(name: str, pickled: Pickled) -> "Definition":
        content = Attachment(uuid.uuid4().hex, pickled.payload)
        return Definition(name, pickled.key, attachment=content)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"attachment": Attachment(self.attachment.id)}

    def names(self) -> dict[str, Any]:
        return _loaded(self.attachment)

    def unset(self) -> Collection[str]:
        """A caller's `def args(batch=4)` must not get the config's default instead."""
        return tuple(self.names().get("UNSET", ()))

    def error(self, message: str, line: int | None = None) -> UsageError:
        message = _CONSTANT.sub(lambda found: found[0].lower(), message)
        return UsageError(f"{self.name}: {message}")


@functools.partial(per_sweep, most=1)
def _loaded(attachment: Attachment) -> dict[str, Any]:
    names: dict[str, Any] = pickle.loads(attachment.read())
    return names
