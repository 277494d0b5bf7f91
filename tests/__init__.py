import os

# Before NumPy loads. Idle threads would spin, and take the CPU from the tests beside them.
os.environ |= {"TVM_THREAD_POOL_SPIN_COUNT": "100", "OPENBLAS_THREAD_TIMEOUT": "10"}
os.environ |= {"OMP_WAIT_POLICY": "passive"}
