"""Large content that many jobs need, such as a caller's arrays. A process is sent it only once."""

from dataclasses import dataclass, field

# The last one that this process was given.
_HELD: dict[str, bytes] = {}


@dataclass(frozen=True)
class Attachment:
    """It has no content on its way to a process that holds that already."""

    id: str
    content: bytes | None = field(default=None, repr=False, compare=False)

    def hold(self) -> None:
        if self.content is not None:
            release()
            _HELD[self.id] = self.content

    def read(self) -> bytes:
        return _HELD[self.id] if self.content is None else self.content


def release() -> None:
    _HELD.clear()
