"""What the tests of monitoring share."""

import json
import re
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

DOCS = Path(__file__).resolve().parents[2] / "docs" / "monitoring.md"


def undocumented(names, section):
    """The names that no first cell of a table in this section has. There, `<x>` stands for any text."""
    text = DOCS.read_text().partition(f"\n## {section}\n")[2].partition("\n## ")[0]
    listed = [
        name for cell in re.findall(r"^\| (.+?) \|", text, re.M) for name in re.findall("`(.+?)`", cell)
    ]
    patterns = [re.sub("<.+?>", "[^/]+", re.escape(name)) for name in listed]
    return sorted(name for name in names if not any(re.fullmatch(pattern, name) for pattern in patterns))


def fetch(url, method="GET", **options):
    return httpx.request(method, url, trust_env=False, timeout=120, **options)


def scrape(url):
    """By name, the samples that Prometheus's own parser finds."""
    found = {}
    for family in text_string_to_metric_families(fetch(f"{url}/metrics").text):
        for sample in family.samples:
            found.setdefault(sample.name, []).append(sample)
    return found


def append_lines(path, records):
    with path.open("a") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)


def warnings_of(project):
    return {warning["name"]: warning for warning in project.status().get("warnings", [])}
