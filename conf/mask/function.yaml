_target_: orchestrator.masks.function.Function
function: ???
unit: element
args: {}
