"""The worked example of docs/cache-safe-clients.md."""

import re
import subprocess
import sys

from tests.diagnosis.judging import rows
from tests.needs import ROOT

PAGE = (ROOT / "docs" / "cache-safe-clients.md").read_text()


def test_the_program_gives_the_pages_table():
    program = re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1]
    causes, computed = {}, {}
    for way in ("replace", "append", "constant"):
        log = subprocess.run([sys.executable, "-c", program, way], capture_output=True, check=True)
        found = rows(log.stdout)
        causes[way] = [row["cause"] for row in found if row["cause"]]
        lost = sum(row["lost_tokens"] for row in found)
        computed[way] = sum(row["computed_tokens"] for row in found)
        figures = len(causes[way]), lost, computed[way], found[-1]["prompt_tokens"]
        assert f"| `{way}` | " + " | ".join(f"{n:,}" for n in figures) + " |" in PAGE
    assert causes == {"replace": ["reminder"] * 29, "append": [], "constant": []}
    assert computed["replace"] > computed["append"] > computed["constant"]
