kind: none
cpus: null
job_memory: null
silence: 30
wait: 30
