"""Make the tables of benchmarks.md from benchmarks/results. A test fails when the page is out of date."""

import json
import re
from pathlib import Path

PAGE = Path(__file__).with_name("benchmarks.md")
RESULTS = PAGE.parent.parent / "benchmarks" / "results"


def table(name):
    if not (file := RESULTS / f"{name}.json").exists():
        return f"`benchmarks/run {name}` has not been run on this release."
    result = json.loads(file.read_text())
    header = list(dict.fromkeys(title for row in result["rows"] for title in row))
    lines = [header, ["---"] * len(header), *([str(row.get(title, "")) for title in header] for row in result["rows"])]
    splits = f"{result['seeds']} splits, " * (result["seeds"] > 1)
    source = f"`benchmarks/run {name}`: {splits}" + "{minutes:g} min, commit `{commit}`, {hardware}.".format(**result)
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) + f"\n{source}"


def page():
    return re.sub(
        r"(?s)<!-- (\w+) -->\n.*?<!-- end -->",
        lambda found: f"<!-- {found[1]} -->\n\n{table(found[1])}\n<!-- end -->",
        PAGE.read_text(),
    )


if __name__ == "__main__":
    PAGE.write_text(page())
