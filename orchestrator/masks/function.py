"""`mask=function`: a user's rule in either signature, a factory of one, or a BlockMask.

It runs on the driver only.
"""

import contextlib
import functools
import importlib
import inspect
import pkgutil
import re
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, NamedTuple, Protocol

from pydantic import Field

from orchestrator.masks import rules
from orchestrator.masks.base import Extent, MaskSource
from orchestrator.masks.build import from_layout
from orchestrator.masks.mask import ONE_MATRIX, Mask, Pair, Stack, grid_shape
from orchestrator.masks.rule_key import random_state, rule_key
from orchestrator.util.caches import per_sweep
from orchestrator.util.errors import UsageError
from orchestrator.util.keys import code_digest, digest
from orchestrator.util.sources import run_file

_WORTH_CACHING = 2**22  # Values of one layout.
# With these first or second, four parameters are (head, i, j) and one that has got no value.
_HEAD, _QUERY = re.compile("_*(h|head.*)"), re.compile("_*(i|q|q_.*|query.*|rows?)")


class MaskCache(Protocol):
    """Where the masks of rules are kept between processes."""

    def mask(self, key: str) -> Mask | None: ...

    def put_mask(self, key: str, mask: Mask) -> None: ...


class _SweepsCache:
    cache: MaskCache | None = None


_of_sweep = per_sweep(_SweepsCache)


def cache_masks_in(cache: MaskCache) -> None:
    """For the rest of this sweep."""
    _of_sweep().cache = cache


class UserMask(NamedTuple):
    """What the user has given, once a factory has been called."""

    kind: Literal["rule", "mask_mod", "block_mask"]
    value: Any
    args: dict[str, Any]

    @staticmethod
    def of(given: Any, args: dict[str, Any]) -> "UserMask":
        if is_block_mask(given):
            if args:
                raise UsageError(f"a BlockMask takes no args, and got {', '.join(args)}")
            return UserMask("block_mask", given, {})
        if not callable(given):
            raise UsageError(f"it should be a function or a BlockMask, not {type(given).__name__}")
        signature = inspect.signature(given)
        names = list(signature.parameters)

        def takes(count: int) -> bool:
            with contextlib.suppress(TypeError):
                return bool(signature.bind(*range(count), **args))
            return False

        if takes(3):
            return UserMask("rule", given, args)
        if (
            takes(4)
            and len(names) > 3
            and (_HEAD.fullmatch(names[0]) or _QUERY.fullmatch(names[1]))
        ):
            raise UsageError(
                f"its parameter {names[3]} has no value: give one in the mask's args. "
                "FlexAttention's rules take (b, h, q_idx, kv_idx)"
            )
        if takes(4):
            return UserMask("mask_mod", given, args)
        if takes(0):
            return UserMask.of(given(**args), {})
        raise UsageError(
            f"it takes ({', '.join(names)}), and the mask's args have ({', '.join(args)}): beside "
            "its args it should take (head, i, j) or (b, h, q_idx, kv_idx), or return such a rule"
        )

    def extent(self) -> Extent:
        return _flex().extent_of(self.value) if self.kind == "block_mask" else Extent()

    def mask(
        self, first: int, shape: Pair, block: Pair, stack: Stack, cache: MaskCache | None
    ) -> Mask:
        if self.kind == "block_mask":

            def by_rule(mask_mod: Any) -> Mask:
                return UserMask("mask_mod", mask_mod, {}).mask(0, shape, block, stack, cache)

            mask: Mask = _flex().from_block_mask(self.value, block, by_rule)
            return mask
        key = rule_key(*self) if shape[0] * shape[1] >= _WORTH_CACHING else None
        name = key and digest(key, first, shape, block, stack, code_digest([Path(__file__).parent]))
        if name and cache and (found := cache.mask(name)):
            return found
        before = key and random_state()

        def is_pure() -> bool:
            return bool(key) and key == rule_key(*self) and before == random_state()

        if self.kind == "rule":
            rule = rules.Rule(self.value, self.args)
            mask = rules.evaluate(rule, shape, block, stack, first, is_pure)
        else:
            mask_mod = functools.partial(self.value, **self.args)
            mask = _flex().evaluate(mask_mod, shape, block, stack, first)
        if name and cache and is_pure():
            cache.put_mask(name, mask)
        return mask


def is_block_mask(value: object) -> bool:
    """Without importing torch."""
    return any(cls.__name__ == "BlockMask" for cls in type(value).__mro__)


def _flex() -> ModuleType:
    try:
        return importlib.import_module(f"{__package__}.flex")
    except ImportError as error:
        needs = "a rule of (b, h, q_idx, kv_idx) needs torch"
        raise UsageError(f"{needs}, which kernelsweep's triton and gpu extras install") from error


class Function(MaskSource):
    """The rule is named in a config, or comes from Python as `callable`."""

    function: str  # FILE.py:NAME or MODULE:NAME.
    unit: Literal["element", "block"]
    args: dict[str, Any]
    callable: Any = Field(default=None, exclude=True)

    @property
    def by_position(self) -> bool:  # type: ignore[override]
        return _given(self).kind != "block_mask"

    def extent(self, block: Pair) -> Extent:
        return _given(self).extent()

    def mask(self, shape: Pair, block: Pair, stack: Stack = ONE_MATRIX) -> Mask:
        return _mask(self, shape, block, stack, 0)

    def from_row(self, first: int, shape: Pair, block: Pair, stack: Stack = ONE_MATRIX) -> Mask:
        if self.unit == "block":
            return super().from_row(first, shape, block, stack)
        return _mask(self, shape, block, stack, first)


@per_sweep  # A sweep keeps one answer, even if the function draws at random or is edited.
def _mask(source: Function, shape: Pair, block: Pair, stack: Stack, first: int) -> Mask:
    given, cache = _given(source), _of_sweep().cache
    with errors_of_rule(source.function, source.callable):
        if source.unit == "element":
            return given.mask(first, shape, block, stack, cache)
        cells = given.mask(0, grid_shape(shape, block)[1:], (1, 1), stack, cache)
        return from_layout(shape, block, cells.blocks, block, cells.batch)


@per_sweep
def _given(source: Function) -> UserMask:
    with errors_of_rule(source.function, source.callable):
        found = _load(source.function) if source.callable is None else source.callable
        given = UserMask.of(found, source.args)
        if given.kind == "block_mask" and source.unit == "block":
            raise UsageError("a BlockMask counts elements, so it takes no unit=block")
        return given


@contextlib.contextmanager
def errors_of_rule(name: str, function: Callable[..., Any] | None) -> Iterator[None]:
    """Whatever goes wrong becomes a `UsageError` that names the function, and its line."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"mask function {name}: {error}") from error
    except (Exception, SystemExit) as error:  # The code is the user's, and may raise anything.
        file = Path(name.rpartition(":")[0]).name
        file = file or getattr(getattr(function, "__code__", None), "co_filename", "?")
        own = [f for f in traceback.extract_tb(error.__traceback__) if f.filename.endswith(file)]
        place = f", line {own[-1].lineno}" if own else ""
        raise UsageError(f"mask function {name}{place}: {type(error).__name__}: {error}") from error


@per_sweep
def _load(name: str) -> Any:
    place, colon, attribute = name.rpartition(":")
    if not colon:
        raise UsageError("expected FILE.py:NAME or MODULE:NAME")
    is_file = place.endswith(".py")
    found = run_file(place).get(attribute) if is_file else pkgutil.resolve_name(name)
    if not (callable(found) or is_block_mask(found)):
        raise UsageError(f"{place} has no function {attribute}")
    return found
