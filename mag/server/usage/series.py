"""Prometheus counters and histograms of requests, by person, agent and model."""

from collections import defaultdict
from collections.abc import Iterator

from prometheus_client import Counter, Histogram
from prometheus_client.core import Metric

from mag.history.record import RequestRecord
from mag.server.usage.names import AgentNames

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300, 600)
_SPEEDS = (1, 2, 5, 10, 20, 35, 50, 75, 100, 150, 200, 300, 500, 1000)
_COUNTERS = {  # by the record's field
    "prompt_tokens": "Prompt tokens, the cached ones included.",
    "cached_tokens": "Prompt tokens that came from the cache.",
    "output_tokens": "Tokens generated.",
    "joules": "The requests' share of the device's measured energy.",
}
_HISTOGRAMS = {  # by metric: the record's field, its meaning, and the buckets
    "duration_seconds": ("seconds", "From submission to the end.", _SECONDS),
    "queue_seconds": ("queue_seconds", "Waiting to run, preempted, or paused.", _SECONDS),
    "load_seconds": ("load_seconds", "Waiting for the model to load.", _SECONDS),
    "prefill_seconds": ("prefill_seconds", "Restoring and computing the prompt.", _SECONDS),
    "decode_seconds": ("decode_seconds", "Generating the reply.", _SECONDS),
    "first_token_seconds": ("first_token_seconds", "From submission to a token.", _SECONDS),
    "decode_tokens_per_second": ("decode_speed", "A reply's decode speed.", _SPEEDS),
}


class _OnePerson:
    """Every family, for one person. Histograms have many series, so they go without `agent`."""

    def __init__(self) -> None:
        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"mag_{name}", meaning, ("person", *labels), registry=None)

        labels = ("agent", "model")
        self.requests = counter("usage_requests", "Requests that have ended.", *labels, "outcome")
        self.misses = counter("usage_cache_misses", "Requests that missed.", *labels, "cause")
        self.errors = counter("http_errors", "Requests that were answered with an error.", "status")
        self.counters = {
            field: counter(f"usage_{field}", meaning, *labels)
            for field, meaning in _COUNTERS.items()
        }
        self.histograms = {
            field: Histogram(
                f"mag_request_{name}", meaning, ("person", "model"), registry=None, buckets=buckets
            )
            for name, (field, meaning, buckets) in _HISTOGRAMS.items()
        }

    def collect(self) -> Iterator[Metric]:
        counters = (self.requests, *self.counters.values(), self.misses, self.errors)
        for family in (*counters, *self.histograms.values()):
            yield from family.collect()


class Series:
    """Kept apart by `Person.id`, so that each can be shown their own. One thread may add."""

    def __init__(self) -> None:
        self._people: dict[str, _OnePerson] = defaultdict(_OnePerson)
        self._agents = AgentNames()

    def add(self, record: RequestRecord) -> None:
        own, person = self._people[record.person_id], record.person
        agent = label(self._agents.of(record.person_id, record.agent))
        model = label(record.model)
        own.requests.labels(person, agent, model, record.outcome).inc()
        if record.miss_cause:
            own.misses.labels(person, agent, model, record.miss_cause).inc()
        for field, counter in own.counters.items():
            if (value := getattr(record, field)) is not None:
                counter.labels(person, agent, model).inc(value)
        for field, histogram in own.histograms.items():
            of_replies = field == "decode_seconds" and record.task != "generate"
            if (value := getattr(record, field)) is not None and not of_replies:
                histogram.labels(person, model).observe(value)

    def add_error(self, person_id: str, person: str, status: int) -> None:
        self._people[person_id].errors.labels(person, status).inc()

    def collect(self, person_id: str | None) -> list[Metric]:
        """One person's, or everyone's. Those of the same name, or of none, are added up."""
        people = [own for id, own in list(self._people.items()) if person_id in (None, id)]
        families = {family.name: family for family in _OnePerson().collect()}
        sums: dict[tuple[str, str, tuple[tuple[str, str], ...]], float] = defaultdict(float)
        for family in (family for own in people for family in own.collect()):
            for sample in family.samples:
                if not sample.name.endswith("_created"):
                    sums[family.name, sample.name, tuple(sample.labels.items())] += sample.value
        for (name, sample_name, labels), value in sums.items():
            families[name].add_sample(sample_name, dict(labels), value)
        return list(families.values())


def label(text: str) -> str:
    """A lone surrogate could not be sent. The library escapes the rest."""
    return text.encode(errors="replace").decode()
