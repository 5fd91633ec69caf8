"""Until inspect uses `gabctl.runs.folder.Run`."""

from gabctl.runs import folder
from gabctl.runs.metrics import Metrics


class Run(folder.Run):
    def latest_metrics(self) -> Metrics:
        return self.metrics.latest()
