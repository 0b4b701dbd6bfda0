"""Every sample of a comparison, as stored, and the medians drawn from them."""

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median

from compare.lib.scenario import Scenario

OURS = "hybrid-runtime"
_VERSION = 1


@dataclass(frozen=True)
class Sample:
    engine: str
    settings: str
    value: float  # tokens a second, or seconds
    peak_memory: int
    limit: float | None = None  # the machine's limit in tokens a second, measured alongside


@dataclass(frozen=True)
class Row:
    """One model in one scenario, with all engines alternating."""

    model: str
    scenario: Scenario
    conditions: str  # processor, threads and any cap on the instruction set
    samples: list[Sample]

    def best(self) -> dict[str, Sample]:
        """Each engine's medians at the settings that served it best."""
        runs = defaultdict(list)
        for sample in self.samples:
            runs[sample.engine, sample.settings].append(sample)
        medians = [
            Sample(*key, median(s.value for s in run), int(median(s.peak_memory for s in run)))
            for key, run in runs.items()
        ]
        return {sample.engine: sample for sample in sorted(medians, key=self.speed)}

    def speed(self, sample: Sample) -> float:
        return self.scenario.speed(sample.value)

    def runs(self, like: Sample) -> int:
        return sum((s.engine, s.settings) == (like.engine, like.settings) for s in self.samples)

    def ratio(self) -> float | None:
        """How many times as fast as the better peer we are."""
        speeds = {engine: self.speed(sample) for engine, sample in self.best().items()}
        ours = speeds.pop(OURS)
        return ours / max(speeds.values()) if speeds else None

    def share_of_limit(self) -> float | None:
        shares = [sample.value / sample.limit for sample in self.samples if sample.limit]
        return median(shares) if shares else None


def save(rows: list[Row], path: Path) -> None:
    path.write_text(json.dumps({"version": _VERSION, "rows": list(map(asdict, rows))}, indent=1))


def load(paths: Iterable[Path]) -> list[Row]:
    """A later file's row replaces an earlier one's: samples of different runs never mix."""
    rows = {}
    for path in paths:
        try:
            stored = json.loads(path.read_bytes())
            if stored["version"] != _VERSION:
                raise ValueError
            for fields in stored["rows"]:
                scenario = Scenario(**fields["scenario"])
                samples = [Sample(**sample) for sample in fields["samples"]]
                row = Row(fields["model"], scenario, fields["conditions"], samples)
                rows[row.model, row.scenario, row.conditions] = row
        except (ValueError, KeyError, TypeError):
            raise ValueError(f"{path} does not hold results of version {_VERSION}") from None
    return list(rows.values())


def sections(rows: list[Row]) -> dict[tuple[Scenario, str], list[Row]]:
    """The rows that belong in one table, by scenario and conditions."""
    grouped = defaultdict(list)
    for row in rows:
        grouped[row.scenario, row.conditions].append(row)
    return grouped


def engines(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(sample.engine for row in rows for sample in row.samples))
