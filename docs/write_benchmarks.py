"""Make the tables of benchmarks.md from benchmarks/results. A test fails when the page is out of date."""

import json
import re
from pathlib import Path

PAGE = Path(__file__).with_name("benchmarks.md")
RESULTS = PAGE.parent.parent / "benchmarks" / "results"


def table(name):
    result = json.loads((RESULTS / f"{name}.json").read_text())
    header = list(dict.fromkeys(title for row in result["rows"] for title in row))
    lines = [header, ["---"] * len(header), *([str(row.get(title, "")) for title in header] for row in result["rows"])]
    splits = f"{result['seeds']} splits, " * (result["seeds"] > 1)
    command = result.get("command", f"benchmarks/run {name}")
    source = f"`{command}`: {splits}" + "{minutes:g} min, commit `{commit}`, {hardware}.".format(**result)
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) + f"\n{source}"


def page():
    text = PAGE.read_text()
    for name in (file.stem for file in RESULTS.glob("*.json")):
        before, after = re.split(f"(?s)<!-- {name} -->\n.*?<!-- end -->", text)
        text = f"{before}<!-- {name} -->\n\n{table(name)}\n<!-- end -->{after}"
    return text


if __name__ == "__main__":
    PAGE.write_text(page())
