"""The closing summary, for the terminal."""

from alma_lightning.errors import plain
from alma_lightning.judging.metrics import Metrics
from alma_lightning.report import audits, findings, verdict, words


def summarise(metrics: Metrics) -> str:
    lines: list[tuple[str, object]] = [("Guarantee", words.guarantee(metrics))]
    if metrics.test.rows:
        lines += [
            ("", words.evidence(metrics)),
            ("Missed", words.test_misses(metrics)),
            ("", words.outcomes(metrics)),
            ("Answers", words.answers(metrics)),
            ("Ranks", metrics.ranks and findings.ranks(metrics.ranks)),
            ("Cost", words.cost(metrics)),
            ("Requests", metrics.terms.max_requests and words.requests(metrics)),
            ("", verdict.price_of_the_limit(metrics.savings)),
            ("Verdict", verdict.headline(metrics.savings)),
            ("", verdict.stepwise(metrics.savings)),
            ("", verdict.today(metrics.savings)),
        ]
    elif expected := metrics.forecast.expected:
        rows = f"{metrics.forecast.validation_rows:,} tuning rows"
        found = f"{words.share(expected['answered'])} get one class and {words.share(expected['error'])} are missed"
        lines.append(("Forecast", f"Of {rows}, {found}. `alma validate` tests it on held-out rows."))
    lines += [
        ("Audits", audits.guarantee(metrics.guarantee, metrics.settling)),
        ("New taxa", findings.new_taxa(metrics)),
        ("Novel", findings.novelty(metrics)),
        *zip(("Monitor", ""), findings.monitoring(metrics.monitor) if metrics.monitor else [], strict=False),
        ("Plan", metrics.order != "listed" and words.choice(metrics)),
        ("Columns", words.columns(metrics)),
        ("Results", metrics.data.get("results")),
        ("Labels", words.labelling(metrics)),
        ("Privacy", metrics.kept_rows and f"{metrics.kept_rows} It is as private as the table."),
        ("Device", metrics.device and f"Trained on {plain(metrics.device)}."),
        *(("Warning", caution) for caution in words.cautions(metrics)),
    ]
    table = _stages(metrics) if metrics.test.rows else []
    return "\n".join([*table, *(f"{title:<11}{said}" for title, said in lines if said)])


def _stages(metrics: Metrics) -> list[str]:
    rows, width = metrics.test.rows, max(len("Stage"), *(len(stage.name) for stage in metrics.stages))
    table = [f"{'Stage':<{width}}     Price   Reached  Answered     Wrong"]
    for stage in metrics.stages:
        counts = "".join(f"{n:>10,}" for n in (round(stage.reached * rows), round(stage.answered * rows), stage.wrong))
        table.append(f"{plain(stage.name):<{width}}{words.money(stage.cost):>10}{counts}")
    return [*table, ""]
