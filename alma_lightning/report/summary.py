"""The closing summary, for the terminal."""

from alma_lightning.errors import plain
from alma_lightning.report import findings, words
from alma_lightning.report.words import Metrics, money


def summarise(metrics: Metrics) -> str:
    test = metrics["test"]
    lines: list[tuple[str, object]] = [("Promise", words.promise(metrics))]
    if test["rows"]:
        answered = f"{round(test['answered'] * test['rows']):,} of {test['rows']:,} test cases"
        lines += [
            ("", words.verdict(metrics)),
            ("Answers", f"{answered}, {test['wrong']:,} of them wrong.{_sets(metrics)}"),
            ("Ranks", "ranks" in metrics and findings.ranks(metrics)),
            ("Bill", words.bill(metrics)),
            ("Verdict", findings.headline(metrics)),
        ]
    monitor = findings.monitoring(metrics) if "monitor" in metrics else []
    lines += [
        ("Novel", findings.novelty(metrics)),
        *zip(("Monitor", ""), monitor, strict=False),
        ("Plan", metrics.get("order") == "adaptive" and words.choice(metrics)),
        ("Columns", words.columns(metrics)),
        ("Labels", words.labelling(metrics)),
        ("Device", "device" in metrics and f"Trained on {plain(metrics['device'])}."),
        *(("Warning", caution) for caution in words.cautions(metrics)),
    ]
    return "\n".join(
        [*(_stages(metrics) if test["rows"] else []), *(f"{title:<9}{said}" for title, said in lines if said)]
    )


def _stages(metrics: Metrics) -> list[str]:
    rows, width = metrics["test"]["rows"], max(len(stage["name"]) for stage in [*metrics["stages"], {"name": "Stage"}])
    table = [f"{'Stage':<{width}}     Price   Reached  Answered     Wrong"]
    for stage in metrics["stages"]:
        counts = [round(stage["reached"] * rows), round(stage["answered"] * rows), stage["wrong"]]
        table.append(
            f"{plain(stage['name']):<{width}}{money(stage['cost']):>10}" + "".join(f"{n:>10,}" for n in counts)
        )
    return [*table, ""]


def _sets(metrics: Metrics) -> str:
    size, classes = metrics["test"]["unanswered_set_size"], metrics["class_count"]
    return f" The rest end with {size:.1f} of {classes:,} classes on average." if size and classes > 2 else ""
