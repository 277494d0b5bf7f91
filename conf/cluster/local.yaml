kind: local
cpus: null
