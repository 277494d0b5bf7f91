"""Turns a library's differentiable attention into the call of the pass that a problem asks for."""

import importlib
from collections.abc import Callable

from orchestrator.ops.attention import attention_of
from orchestrator.ops.base import Array, Problem
from orchestrator.runtime.launcher import Returning

Results = dict[str, Array]  # By the names of the op's operands.


def bind_passes(
    problem: Problem, buffers: dict[str, Array], attend: Callable[..., Results]
) -> Returning:
    """`attend` takes Q, K, V and, if the op has them, the sinks. It gives O, and LSE if asked."""
    op, torch = attention_of(problem), importlib.import_module("torch")
    names = [name for name in ("Q", "K", "V", "sinks") if name in problem.operands]
    leaves = [buffers[name].detach().requires_grad_(op.has_backward) for name in names]

    def backward(results: Results, again: bool) -> Results:
        found = torch.autograd.grad(results["O"], leaves, buffers["dO"], retain_graph=again)
        return {f"d{name}": gradient for name, gradient in zip(names, found, strict=True)}

    return call_of_pass(problem, lambda: attend(*leaves), backward)


def call_of_pass(
    problem: Problem, forward: Callable[[], Results], backward: Callable[[Results, bool], Results]
) -> Returning:
    """`backward` gets what `forward` gave, and whether it will be called with that again."""
    op, saved = attention_of(problem), Results()
    if op.pass_ == "forward":
        return Returning(forward)
    if op.pass_ == "both":
        return Returning(lambda: (results := forward()) | backward(results, False))
    return Returning(lambda: backward(saved, True), renew=lambda: saved.update(forward()))


def refusal(problem: Problem, who: str, *options: str) -> str | None:
    """If the problem has one of these keys of the op on."""
    op = attention_of(problem)
    wanted = [name for name in options if getattr(op, name) and (name != "lse" or op.has_forward)]
    return f"{who} has no op.{wanted[0]}" if wanted else None
