kind: ray
address: null
job_memory: null
min_nodes: 1
silence: 30
wait: 600
