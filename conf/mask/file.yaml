_target_: orchestrator.masks.file.File
path: ???
additive: null
invert: false
unit: element
array: null
index: null
shape: null
