"""A head with Ray's autoscaler, whose fake provider starts real nodes on this machine.

Ray's own `AutoscalingCluster` would end every Ray process of the machine. This prints the head's
address, and then answers each line of its input with the number of living nodes.
"""

import json
import os
import sys
from pathlib import Path

HOME = Path(os.environ["HOME"])
# Without this file in HOME, Ray asks the cloud providers' metadata addresses.
(HOME / "ray_bootstrap_config.yaml").write_text("{}")
HEAD = "f" * 51 + "00000"
os.environ |= {"RAY_FAKE_CLUSTER": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
os.environ |= {"RAY_CLOUD_INSTANCE_ID": HEAD, "RAY_OVERRIDE_NODE_ID_FOR_TESTING": HEAD}


def config(address):
    # By its own name, it would read a file of defaults that Ray's wheel lacks.
    fake = "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider"
    provider = {"type": "external", "module": fake, "gcs_address": address, "head_node_id": HEAD}
    provider |= {"launch_multiple": True, "use_node_id_as_ip": True}
    provider |= {"disable_node_updaters": True, "disable_launch_config_check": True}
    types = {
        "ray.head.default": {"resources": {"CPU": 1}, "max_workers": 0},
        "gpu": {"resources": {"CPU": 1, "GPU": 1}, "max_workers": 2},
    }
    commands = "initialization setup head_setup worker_setup head_start_ray worker_start_ray"
    return {
        "cluster_name": "test",
        "provider": provider,
        "available_node_types": {name: one | {"node_config": {}} for name, one in types.items()},
        "head_node_type": "ray.head.default",
        "max_workers": 2,
        "upscaling_speed": 10,
        "idle_timeout_minutes": 0.4,
        "auth": {},
        "file_mounts": {},
        "cluster_synced_files": [],
    } | {f"{name}_commands": [] for name in commands.split()}


def main(address):
    from ray._private.node import Node
    from ray._private.parameter import RayParams
    from ray._raylet import GcsClient

    class Head(Node):
        def start_api_server(self, **_):
            """It would report to Ray's makers."""

    (path := HOME / "autoscaler.json").write_text(json.dumps(config(address)))
    host, port = address.split(":")
    place = {"node_ip_address": host, "gcs_server_port": int(port), "temp_dir": str(HOME / "r")}
    less = {"include_dashboard": False, "include_log_monitor": False}
    settings = RayParams(num_cpus=1, num_gpus=0, autoscaling_config=str(path), **place, **less)
    print(Head(settings, head=True).gcs_address, flush=True)
    for _ in sys.stdin:
        nodes = GcsClient(address=address).get_all_node_info().values()
        print(sum(node.state == node.ALIVE for node in nodes), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
