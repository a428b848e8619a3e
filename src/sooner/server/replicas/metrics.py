"""The replicas' metrics as one page."""

from collections.abc import Iterable, Sequence

from prometheus_client import Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

Report = tuple[int, Sequence[Metric]]
"""A replica's number, and its metrics."""


class MergedMetrics(Collector):
    """Each sample has its replica's number as its `engine`."""

    def __init__(self, reports: Sequence[Report]) -> None:
        self._reports = reports

    def collect(self) -> Iterable[Metric]:
        merged: dict[str, Metric] = {}
        for number, families in sorted(self._reports, key=lambda report: report[0]):
            for family in families:
                into = merged.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                into.samples += [one._replace(labels=one.labels | {"engine": str(number)}) for one in family.samples]
        return [*merged.values(), GaugeMetricFamily("sooner:replicas", "Replicas that answered", len(self._reports))]

    def render(self) -> bytes:
        return generate_latest(self)
