"""A run's losses, scores and report in MLflow, in a local folder. It needs `pip install mlflow`.

python examples/mlflow_sink.py DATA runs/tracked
mlflow ui --backend-store-uri runs/tracked/mlruns
"""

import os
import sys
from pathlib import Path

import maskwright

os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")


def main(data: Path, folder: Path, **options: object) -> None:
    import mlflow

    mlflow.set_tracking_uri((folder / "mlruns").absolute().as_uri())
    mlflow.set_experiment("segmentation")
    with mlflow.start_run():
        result = maskwright.train(
            data, out=folder / "run", sink=lambda step, values: mlflow.log_metrics(values, step=step), **options
        )
        mlflow.log_metric("miou", result.scores.miou)
        mlflow.log_artifact(result.run / "report.html")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), time="5m")
