"""Train the agent of examples/agent, and print its held-out return before and after.

Arguments are settings, as in generator.engine=transformers.
"""

import json
import subprocess
import sys
from pathlib import Path

import rollstream

CONFIG = Path(__file__).parents[2] / "examples" / "agent" / "config.yaml"


def main() -> None:
    subprocess.run([sys.executable, "-m", "rollstream", "run", CONFIG, *sys.argv[1:]], check=True)
    folder = Path(rollstream.load_config(CONFIG, *sys.argv[1:]).run.dir)
    results = json.loads((folder / "summary.json").read_text())["evaluation"]
    for when in ("before", "after"):
        mean, low, high = (results[when][f"eval/test/reward{end}"] for end in ("", "/low", "/high"))
        failed = results[when]["eval/test/episodes/failed_ratio"]
        print(f"{when:7} {mean:.2f} [{low:.2f}, {high:.2f}]; {failed:.0%} of the episodes failed")


if __name__ == "__main__":
    main()
