"""A job that only holds resources. For each line KIND COUNT it answers whether it has got them."""

import sys

from orchestrator.executors.ray import addresses


def main(address):
    addresses.prepare_for(addresses.reached(address))
    from ray.util import placement_group, remove_placement_group

    from orchestrator.executors.ray import connection

    held = {}
    with connection.connected(address, connection.node_here(address)):
        for kind, count in map(str.split, sys.stdin):
            if kind in held:
                remove_placement_group(held.pop(kind))
            if int(count):
                held[kind] = placement_group([{kind: int(count)}])
            print(kind not in held or held[kind].wait(60), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
