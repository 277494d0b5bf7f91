"""What kernelsweep's cost of a point is held against: Hydra's Ray launcher with an empty job."""

import os
from typing import Any

import hydra


@hydra.main(config_path=None, version_base="1.3")
def job(config: Any) -> None:
    from mlflow import MlflowClient
    from mlflow.entities import Metric, Param

    client = MlflowClient(os.environ["MLFLOW_TRACKING_URI"])
    run = client.create_run(os.environ["EXPERIMENT"]).info.run_id
    client.log_batch(
        run,
        metrics=[Metric(f"metric{n}", n, 0, 0) for n in range(20)],
        params=[Param(f"param{n}", str(config.point)) for n in range(20)],
    )
    client.log_text(run, "kernel", "kernel.txt")
    client.set_terminated(run)


if __name__ == "__main__":
    job()
