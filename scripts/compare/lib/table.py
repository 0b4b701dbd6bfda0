"""Results as Markdown."""

from statistics import geometric_mean

from compare.lib.results import OURS, Row, Sample, engines, sections


def markdown(rows: list[Row]) -> str:
    """One table for each machine and thread count."""
    conditions = dict.fromkeys(row.conditions for row in rows)
    return "\n\n".join(
        f"{name}\n\n{_table([row for row in rows if row.conditions == name])}"
        for name in conditions
    )


def _table(rows: list[Row]) -> str:
    names = engines(rows)
    header = ["Scenario", "Model", *names, "Against the better peer", "Share of the limit"]
    lines = [header, ["---"] * 2 + ["---:"] * (len(header) - 2)]
    for (scenario, _), section in sections(rows).items():
        title = scenario.title + ("" if scenario.is_duration else " (tokens/s)")
        for row in section:
            best, ratio, share = row.best(), row.ratio(), row.share_of_limit()
            lines.append(
                [
                    title if row is section[0] else "",
                    row.model,
                    *(_cell(row, best[name]) if name in best else "" for name in names),
                    f"{ratio:.2f}×" if ratio else "",
                    f"{share:.0%}" if share else "",
                ]
            )
        ratios = [ratio for row in section if (ratio := row.ratio())]
        if len(ratios) > 1:
            mean = f"**{geometric_mean(ratios):.2f}×**"
            lines.append(["", "geometric mean", *[""] * len(names), mean, ""])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cell(row: Row, sample: Sample) -> str:
    star = "\\*" if row.runs(sample) < row.runs(row.best()[OURS]) else ""
    if row.scenario.is_duration:
        return f"{sample.value:.1f} s{star}, peak {sample.peak_memory / 1e9:.1f} GB"
    return f"{sample.value:,.{0 if sample.value >= 100 else 1}f}{star}"
