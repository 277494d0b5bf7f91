"""Back ends whose kernels are the real one with a fault added."""

import dataclasses

from orchestrator.backends.tvm.backend import Tvm


class Faulty(Tvm):
    """With `fault=none` it is right. Its short list has a candidate for each of `others`."""

    fault: str = "none"
    others: str = ""

    def shortlist(self, problem, device, planner):
        return [{"fault": fault} for fault in self.others.split("+") if fault]

    def generate(self, problem, device, planner, params):
        params = dict(params)
        fault = params.pop("fault", self.fault)
        candidate = super().generate(problem, device, planner, params)
        plan, recipe = candidate.plan, candidate.recipe
        if fault == "syntax":
            recipe = dataclasses.replace(recipe, constants={})
        if fault == "wild_table":
            plan = dataclasses.replace(
                plan, tables=plan.tables | {"cols": plan.tables["cols"] + 10**7}
            )
        params = candidate.params | {"fault": fault}
        return dataclasses.replace(candidate, plan=plan, recipe=recipe, params=params)

    def compile(self, candidate):
        fault = candidate.params["fault"]
        build = super().compile(candidate)
        return dataclasses.replace(build, files=build.files | {"fault": fault.encode()})

    def prepare(self, build, problem, device, buffers):
        kernel = super().prepare(build, problem, device, buffers)
        fault = build.files["fault"].decode()

        def call():
            kernel()
            FAULTS.get(fault, lambda buffers: None)(buffers)

        return call


def assign(name, index, value):
    def fault(buffers):
        buffers[name][index] = value

    return fault


def scale(factor):
    def fault(buffers):
        buffers["O"] *= factor

    return fault


def swap_blocks(buffers):
    buffers["O"][0, [0, 1]] = buffers["O"][0, [1, 0]]


def slow(buffers):
    for _ in range(300):
        buffers["O"] *= 1


FAULTS = {
    "zeros": assign("O", ..., 0),
    "nan": assign("O", (-1, -1, 0, 0), float("nan")),
    "infinity": assign("O", (0, 0, 0, 0), float("inf")),
    "dropped_block": assign("O", (1, 2, 0, 0), 1e-9),
    "zero_block": assign("O", (1, 2), 0),
    "one_element": assign("O", (2, 3, 1, 1), 100),
    "dirty_padding": assign("O", (0, -1, -1, -1), 1),
    "changes_input": assign("W", (0, 0, 0), 9),
    "slightly_off": scale(1 + 4.5e-5),
    "swaps_blocks": swap_blocks,
    "slow": slow,
}


class Logged(Tvm):
    """Writes down each compile."""

    log: str

    def compile(self, candidate):
        with open(self.log, "a") as file:
            print("compile", file=file)
        return super().compile(candidate)
