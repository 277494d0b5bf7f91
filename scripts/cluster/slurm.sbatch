#!/usr/bin/env bash
# Runs one sweep on a Slurm allocation. Submit it from the sweep's workdir, in an environment with
# kernelsweep that all nodes have:
#
#   sbatch --nodes=4 --gpus-per-node=8 --time=8:00:00 \
#     CHECKOUT/scripts/cluster/slurm.sbatch +experiment=large sweep.seconds=7.8h
#
# A job that is requeued, or submitted again, goes on where the last one stopped.
#SBATCH --job-name=kernelsweep
#SBATCH --exclusive
#SBATCH --no-kill
#SBATCH --ntasks-per-node=1
#SBATCH --open-mode=append
set -euo pipefail

RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token
head=$SLURMD_NODENAME port=${PORT:-$((20000 + SLURM_JOB_ID % 10000))}
address=$(scontrol show node "$head" | grep -o 'NodeAddr=[^ ]*' | cut -d= -f2):$port

trap 'kill $(jobs -p) 2>/dev/null || true; wait' EXIT
for host in $(scontrol show hostnames "$SLURM_JOB_NODELIST"); do
  role=()
  [ "$host" != "$head" ] || role=(--head)
  # A step for each node, so that one that dies takes no other with it.
  srun --nodes=1 --ntasks=1 --nodelist="$host" --overlap --cpu-bind=none \
    kernelsweep node "${role[@]}" "$address" &
done
for _ in $(seq 300); do (: <>"/dev/tcp/${address%:*}/$port") 2>/dev/null && break || sleep 1; done

kernelsweep "$@" cluster=ray "cluster.address='$address'" "cluster.min_nodes=$SLURM_JOB_NUM_NODES"
