"""`nn.SparseLinear`: a pruned linear layer for inference."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from orchestrator.nn import linear_op

PLANS = "auto", "csr", "bitmap"
_NEARLY_EMPTY = 0.01  # Below this density, a GPU reads compressed rows sooner than bitmaps.


class SparseLinear(torch.nn.Module):  # type: ignore[misc]
    """Computes what `torch.nn.Linear` does, and skips the weights that are zero.

    Its device holds only the packed weight. Its `state_dict` is that of a `Linear`, so either can
    load the other's.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None = None, plan: str = "auto") -> None:
        """It copies them. `plan` is "csr" or "bitmap", and holds wherever that can run."""
        super().__init__()
        if plan not in PLANS:
            raise ValueError(f"plan should be one of {', '.join(PLANS)}, and is {plan!r}")
        if weight.ndim != 2 or not weight.numel():
            raise ValueError(f"weight should be a matrix, and has the shape {(*weight.shape,)}")
        if bias is not None and bias.shape != weight.shape[:1]:
            raise ValueError(f"bias should have the shape ({len(weight)},), not {(*bias.shape,)}")
        if reason := linear_op.refusal(weight):
            raise ValueError(reason)
        if plan == "bitmap" and not linear_op.takes_bitmaps(weight):
            raise ValueError("plan='bitmap' needs 16-bit floats, and an NVIDIA GPU from sm_80 on")
        (self.out_features, self.in_features), self._asked = weight.shape, plan
        own = (
            None if bias is None else torch.nn.Parameter(bias.detach().to(weight, copy=True), False)
        )
        self.register_parameter("bias", own)
        self._take(weight)

    @classmethod
    def from_linear(cls, layer: torch.nn.Linear, plan: str = "auto") -> Self:
        """From a layer whose pruned weights are zeros, or are masked by `torch.nn.utils.prune`."""
        if not isinstance(layer, torch.nn.Linear):
            raise TypeError(f"layer should be a torch.nn.Linear, and is a {type(layer).__name__}")
        made = cls(pruned(layer, "weight"), pruned(layer, "bias"), plan)
        made.training = layer.training
        return made

    @property
    def weight(self) -> Tensor:
        """A dense copy, which is made only once more than its shape, dtype or device is read."""
        if not torch.compiler.is_compiling():
            return _Weight(self)
        identity = torch.eye(self.in_features, dtype=self._zeros.dtype, device=self._zeros.device)
        return linear_op.multiply_op(identity, self._zeros, self._arrays(), self._packing).T

    def forward(self, input: Tensor) -> Tensor:
        zeros, bias = self._zeros, self._zeros if self.bias is None else self.bias
        if self._refusal:
            raise ValueError(self._refusal)
        if torch.is_grad_enabled() and (input.requires_grad or bias.requires_grad):
            raise RuntimeError(
                "SparseLinear is for inference, and this call needs a gradient: "
                "call the model under torch.no_grad() or torch.inference_mode()"
            )
        is_cast = torch.is_autocast_enabled(zeros.device.type) and input.is_floating_point()
        x = input.to(zeros.dtype) if is_cast else input
        if x.ndim == 0 or x.shape[-1] != self.in_features:
            shape = tuple(x.shape)
            raise ValueError(f"the input should have {self.in_features} features, and is {shape}")
        if (x.dtype, x.device) != (zeros.dtype, zeros.device):
            own = f"the layer is {zeros.dtype} on {zeros.device}"
            raise ValueError(f"the input is {x.dtype} on {x.device}, and {own}")
        if (bias.shape, bias.dtype, bias.device) != (zeros.shape, zeros.dtype, zeros.device):
            raise ValueError("the bias has been replaced by one of another shape, dtype or device")
        # The op's dispatch takes longer than a small layer, and only a tracer needs it.
        is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing() or type(x) is not Tensor
        multiply = linear_op.multiply_op if is_traced else linear_op.multiply
        out = multiply(x, bias, self._arrays(), self._packing)
        return out.to(torch.get_autocast_dtype(zeros.device.type)) if is_cast else out

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return (
            f"{sizes}, bias={self.bias is not None}, sparsity={self.sparsity:.1%}, plan={self.plan}"
        )

    def _arrays(self) -> list[Tensor]:
        return [self._buffers[name] for name in self._names]

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def _take(self, weight: Tensor) -> None:
        """The host keeps the weight as bits and values, from which any device's form is made."""
        weight = weight.detach()
        if not weight.is_meta:
            kept = weight != 0
            self._bits, self._values = np.packbits(kept.cpu().numpy()), weight[kept].cpu()
        self.sparsity = 1 - len(self._values) / weight.numel()
        self._buffers.clear()
        self._refusal, self._packing, self.plan = linear_op.refusal(weight), "", "none"
        arrays: dict[str, Tensor] = {}
        if not self._refusal:
            wants_bitmaps = (
                self.sparsity < 1 - _NEARLY_EMPTY
                if self._asked == "auto"
                else self._asked == "bitmap"
            )
            self.plan = "bitmap" if wants_bitmaps and linear_op.takes_bitmaps(weight) else "csr"
            self._packing, arrays = linear_op.pack(weight, self.plan)
        self._names = [f"_packed_{name}" for name in arrays]
        for name, array in zip(self._names, arrays.values(), strict=True):
            self.register_buffer(name, array, persistent=False)
        self.register_buffer("_zeros", weight.new_zeros(len(weight)), persistent=False)

    def _dense(self) -> Tensor:
        shape = self.out_features, self.in_features
        kept = np.unpackbits(self._bits, count=shape[0] * shape[1]).view(bool).reshape(shape)
        values = self._values.cpu()
        return (
            values.new_zeros(shape).masked_scatter_(torch.from_numpy(kept), values).to(self._zeros)
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`to`, `cuda`, `half` and their like."""
        before = self._zeros
        super()._apply(fn, recurse)
        if self._zeros is not before:
            self._take(self._dense())
        return self

    def __getstate__(self) -> dict[str, Any]:
        """Without what is packed for this device and this release's kernels."""
        return {**super().__getstate__(), "_buffers": {"_zeros": self._zeros}, "_packing": ""}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._take(self._dense())

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        destination[f"{prefix}weight"] = self._dense()
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        key, shape = f"{prefix}weight", (self.out_features, self.in_features)
        if (weight := state_dict.get(key)) is None:
            missing_keys.append(key)
        elif weight.shape != shape:
            error_msgs.append(f"size mismatch for {key}: {(*weight.shape,)} should be {shape}")
        else:
            is_assigned = local_metadata.get("assign_to_params_buffers")
            self._take(weight if is_assigned else weight.to(self._zeros))
        rest = {name: value for name, value in state_dict.items() if name != key}
        reports = missing_keys, unexpected_keys, error_msgs
        super()._load_from_state_dict(rest, prefix, local_metadata, strict, *reports)


def pruned(layer: torch.nn.Linear, name: str) -> Any:
    """`torch.nn.utils.prune` brings the parameter itself up to date only in a call."""
    if hasattr(layer, f"{name}_orig") and hasattr(layer, f"{name}_mask"):
        return getattr(layer, f"{name}_orig").detach() * getattr(layer, f"{name}_mask")
    return getattr(layer, name)


class _Weight(Tensor):  # type: ignore[misc]
    """Models ask for their layers' `weight.dtype` in each call, which must cost nothing.

    As a subclass it also turns off torch's fused encoder layer, which would multiply by it.
    """

    @staticmethod
    def __new__(cls: Any, layer: SparseLinear) -> Any:
        shape, like = (layer.out_features, layer.in_features), layer._zeros
        made = Tensor._make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)
        made.layer = layer
        return made

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(getattr(function, "__self__", None), "__name__", function.__name__)
        if name in ("shape", "size", "ndim", "dim", "dtype", "device", "is_cuda", "requires_grad"):
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs or {})
        is_in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        if is_in_place and (not args or isinstance(args[0], cls)):
            raise RuntimeError("SparseLinear's weight is a copy: change it with load_state_dict")
        return cls.__torch_dispatch__(function, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(cls, lambda one: one.layer._dense(), (args, kwargs or {}))
        return function(*args, **kwargs)
