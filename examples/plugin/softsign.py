"""An op of your own: O = X / (1 + |X|)."""

from typing import ClassVar

from pydantic import PositiveInt

from orchestrator.extend import Unmasked, whole_reference


class Softsign(Unmasked):
    name: ClassVar[str] = "softsign"
    family: ClassVar[str] = "softsign"

    rows: PositiveInt
    cols: PositiveInt

    def input_shapes(self):
        return {"X": (self.rows, self.cols)}

    def output_shape(self):
        return 1, self.rows, self.cols

    def result_shape(self):
        return self.rows, self.cols

    def reference(self, problem, inputs, upload):
        x = inputs["X"][None]
        return whole_reference(x / (1 + abs(x)), upload)

    def flops(self, problem):
        return 3 * self.rows * self.cols
