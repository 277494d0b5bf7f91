_target_: orchestrator.backends.template.backend.Template
path: null
includes: []
flags: []
instances: []
space: {}
compiler: null
