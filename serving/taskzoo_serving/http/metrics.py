"""What `/metrics` reports. No label holds anything that a client chose."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        by_route, by_model = ["model", "route"], ["model"]
        self._requests = Counter(
            "taskzoo_requests",
            "Requests that ended. 499 is a client that left.",
            [*by_route, "status"],
            registry=registry,
        )
        self._seconds = Histogram(
            "taskzoo_request_seconds", "Time to the end of a good reply.", by_route, buckets=_SECONDS, registry=registry
        )
        self.in_flight = Gauge("taskzoo_requests_in_flight", "Requests that wait or run.", by_model, registry=registry)
        self.tokens = Counter("taskzoo_tokens", "Tokens read and written.", by_model, registry=registry)
        self.truncated = Counter("taskzoo_truncated_inputs", "Inputs cut at the limit.", by_model, registry=registry)
        self.batch_rows = Histogram(
            "taskzoo_batch_rows",
            "Rows in an encoder's batch.",
            by_model,
            buckets=[2**x for x in range(9)],
            registry=registry,
        )

    def count(self, model: str, route: str, status: int, seconds: float) -> None:
        self._requests.labels(model, route, status).inc()
        if model and status == 200:
            self._seconds.labels(model, route).observe(seconds)
