kind: ray
address: null
autoscale: true
job_memory: null
min_gpus: 0
min_nodes: 1
silence: 30
wait: 600
