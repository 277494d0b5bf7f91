"""A mask that stays. The full planner plans it once for each size and device."""

import itertools
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import cloudpickle
import torch
from torch import Tensor

from orchestrator.kernels.attention.call import Sizes
from orchestrator.masks.algebra import broadcast, rows_from
from orchestrator.masks.build import from_stack
from orchestrator.masks.function import UserMask, errors_of_rule, is_block_mask
from orchestrator.masks.mask import Mask, Pair, Stack
from orchestrator.masks.rule_key import rule_key
from orchestrator.nn import calls
from orchestrator.nn.builds import user_cache
from orchestrator.nn.forms import require_broadcast
from orchestrator.planning.forms import ranges_of
from orchestrator.util.errors import as_value_error

T = TypeVar("T")
_KEPT = 32  # Plans of one mask, and masks of bare rules.
_LARGEST_BLOCK = 4096
_MOST_RANGES = 64  # Of a query. More are quicker as booleans.
_HANDLES = itertools.count(1)
_BY_HANDLE: "weakref.WeakValueDictionary[int, PlannedMask]" = weakref.WeakValueDictionary()
_LOCK = threading.RLock()


class PlannedMask:
    """A torch op takes no Python object, so it gets the `handle`."""

    def __init__(self, given: Any, block: int, q_offset: int | str) -> None:
        if not isinstance(block, int) or not 0 < block <= _LARGEST_BLOCK:
            raise ValueError(f"block should be from 1 to {_LARGEST_BLOCK}, and is {block!r}")
        if q_offset != "end" and not (isinstance(q_offset, int) and 0 <= q_offset <= 2**30):
            raise ValueError(f'q_offset should be "end" or from 0 to 2^30, and is {q_offset!r}')
        if q_offset and (isinstance(given, Tensor) or is_block_mask(given)):
            raise ValueError("q_offset is for a rule: the rows of this mask are its queries")
        self._block, self._q_offset = (block, block), q_offset
        self._shape: tuple[int, ...] | None = None
        self._source: Mask | UserMask
        with as_value_error():
            if isinstance(given, Tensor):
                self._shape, self._source = tuple(given.shape), _of_tensor(given, block)
            else:
                self._name = getattr(given, "__name__", type(given).__name__)
                with errors_of_rule(self._name, given):
                    self._source = UserMask.of(given, {})
                if self._source.value is not given:
                    raise ValueError(
                        f"{self._name} makes a rule: call it, and pass what it returns"
                    )
        self._masks: OrderedDict[Hashable, Mask] = OrderedDict()
        self._register()

    def _register(self) -> None:
        self._plans: OrderedDict[Hashable, calls.Planned] = OrderedDict()
        self._parts: OrderedDict[Hashable, Tensor | tuple[Tensor, Tensor]] = OrderedDict()
        self._in_graphs: dict[Hashable, calls.Planned] = {}  # A graph has their addresses.
        self.handle = next(_HANDLES)
        _BY_HANDLE[self.handle] = self

    def __getstate__(self) -> bytes:
        """A rule goes by value, with what it has given so far."""
        own = "_plans", "_parts", "_in_graphs", "handle"
        state: bytes = cloudpickle.dumps({k: v for k, v in vars(self).items() if k not in own})
        return state

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(cloudpickle.loads(state))
        self._register()

    def follow(self, given: Any) -> None:
        """Further sizes ask this equal rule, since what the first has captured may have changed."""
        if isinstance(self._source, UserMask):
            self._source = self._source._replace(value=given)

    @staticmethod
    def by_handle(handle: int) -> "PlannedMask":
        if (found := _BY_HANDLE.get(handle)) is None:
            raise RuntimeError("this graph was made with an nn.Mask that no longer exists")
        return found

    def attend(self, target: calls.Target, sizes: Sizes, tensors: dict[str, Tensor]) -> None:
        key = target, sizes[:6], sizes.scoring.options
        is_captured = target.device.type == "cuda" and torch.cuda.is_current_stream_capturing()

        def plan() -> calls.Planned:
            if is_captured:
                raise RuntimeError("call nn.attention with this nn.Mask once before the capture")
            return calls.Planned(target, sizes, self._mask(sizes))

        planned = self._in_graphs.get(key) or _recent(self._plans, key, plan)
        if is_captured:
            self._in_graphs[key] = planned
        planned.run(sizes, tensors)

    def _mask(self, sizes: Sizes) -> Mask:
        shape, stack, source = (sizes.q_len, sizes.kv_len), Stack(*sizes[:2]), self._source
        wanted = *sizes[:2], *shape
        if isinstance(source, Mask):
            require_broadcast(self._shape or (), wanted, "the mask", "queries, keys")
            return broadcast(source, shape)
        if source.kind == "block_mask":
            require_broadcast(source.value.shape, wanted, "the BlockMask", "queries, keys")
            if tuple(source.value.seq_lengths) != shape:
                raise ValueError(f"the BlockMask is {source.value.seq_lengths}, not {shape}")
        first = self._q_offset if isinstance(self._q_offset, int) else shape[1] - shape[0]
        if first < 0:
            raise ValueError(f'q_offset="end", and there are {shape[0]} queries on {shape[1]} keys')
        return _recent(self._masks, wanted, lambda: self._evaluated(source, first, shape, stack))

    def kept(
        self, first: int, shape: Pair, stack: Stack, device: torch.device
    ) -> Tensor | tuple[Tensor, Tensor]:
        """As `kept_by` of nn/mask.py."""

        def upload() -> Tensor | tuple[Tensor, Tensor]:
            mask = self._part(first, shape, stack)
            if (ranges := ranges_of(mask, _MOST_RANGES)) is None:
                return torch.from_numpy(mask.stacked()).to(device)
            starts, ends = (x.reshape(mask.batch, mask.heads, shape[0], -1) for x in ranges)
            return torch.from_numpy(starts).to(device), torch.from_numpy(ends).to(device)

        return _recent(self._parts, (first, shape, stack, device), upload, most=4)

    def _part(self, first: int, shape: Pair, stack: Stack) -> Mask:
        whole, needed = self._source, (first + shape[0], shape[1])
        if isinstance(whole, UserMask):
            if whole.kind != "block_mask":
                return self._evaluated(whole, first, shape, stack)
            whole = self._evaluated(whole, 0, whole.value.seq_lengths, stack)
        m, n = (
            side if side > 1 else least for side, least in zip(whole.shape, needed, strict=True)
        )
        if m < needed[0] or n < needed[1]:
            raise ValueError(
                f"the mask is for {m} queries and {n} keys, and the model has {needed}"
            )
        return rows_from(broadcast(whole, (m, n)), first, shape)

    def _evaluated(self, source: UserMask, first: int, shape: Pair, stack: Stack) -> Mask:
        with as_value_error(), errors_of_rule(self._name, source.value):
            return source.mask(first, shape, self._block, stack, user_cache())


def _of_tensor(tensor: Tensor, block: int) -> Mask:
    if tensor.ndim > 4 or not tensor.numel():
        raise ValueError(f"the mask's shape {(*tensor.shape,)} isn't (batch, heads, queries, keys)")
    kept = tensor[(None,) * (4 - tensor.ndim)]
    kept = kept[tuple(slice(None if step else 1) for step in kept.stride())]
    return from_stack(kept, (block, block), lambda rows: rows.numpy(force=True))


_OF_RULES: OrderedDict[Hashable, PlannedMask] = OrderedDict()


def planned_for_now(given: Any) -> PlannedMask:
    """The one for a rule or a BlockMask with the values that it has now, so it is planned once."""
    key = rule_key(vars(given) if is_block_mask(given) else given)
    if key is None:
        return PlannedMask(given, 16, 0)
    planned = _recent(_OF_RULES, key, lambda: PlannedMask(given, 16, 0))
    planned.follow(given)
    return planned


def _recent(
    kept: OrderedDict[Hashable, T], key: Hashable, make: Callable[[], T], most: int = _KEPT
) -> T:
    with _LOCK:
        if key not in kept:
            kept[key] = make()
        kept.move_to_end(key)
        if len(kept) > most:
            kept.popitem(last=False)
        return kept[key]
