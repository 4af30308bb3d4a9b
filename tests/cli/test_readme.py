"""The README's first job works as written."""

import csv
import shutil

from support import REPOSITORY

# The README starts it through `cargo run`, so only the arguments are compared.
JOB = "run --report --workspace examples/sales --code examples/sales/analyse.py"


def test_the_readme_shows_the_job():
    assert JOB in (REPOSITORY / "README.md").read_text()


def test_the_job_prints_revenue_by_region_and_what_confined_it(shutfast, scratch):
    sales = scratch.own_tree(shutil.copytree(REPOSITORY / "examples/sales", scratch.path / "examples/sales"))
    done = shutfast.call(*JOB.split())
    [table] = sales.glob("*.csv")
    regions = {row["region"] for row in csv.DictReader(table.read_text().splitlines())}
    assert regions
    assert [region for region in regions if region not in done.output] == []
    assert "filesystem" in done.stderr
