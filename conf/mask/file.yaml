_target_: orchestrator.masks.file.File
path: ???
invert: false
unit: element
array: null
index: null
shape: null
