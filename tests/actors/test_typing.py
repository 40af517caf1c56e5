import re
import subprocess
import sys
from pathlib import Path

SAMPLE = Path(__file__).with_name("typed_sample.py")
ROOT = Path(__file__).parents[2]


def test_type_checker_refuses_the_wrong_uses_and_only_those():
    expected = {
        (number, match[1])
        for number, line in enumerate(SAMPLE.read_text().splitlines(), 1)
        if (match := re.search(r"  # ([a-z-]+)$", line))
    }
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", str(SAMPLE)]
    checked = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    errors = re.findall(r":(\d+): error: .*\[([a-z-]+)\]$", checked.stdout, re.MULTILINE)
    assert {(int(number), code) for number, code in errors} == expected, checked.stdout + checked.stderr
