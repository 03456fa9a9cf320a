"""The examples that the README and the docs show."""

import re
import shlex
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = sorted(
    str(page.relative_to(ROOT)) for place in ("", "docs", "examples") for page in (ROOT / place).glob("*.md")
)
FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)


def text(page):
    return (ROOT / page).read_text()


def blocks(page, *languages):
    return [textwrap.dedent(body) for language, body in FENCED.findall(text(page)) if language in languages]


def commands(page, *start):
    """The words of each shell line that starts so, without the variables that it sets."""
    lines = "".join(blocks(page, "sh", "")).replace("\\\n", " ").splitlines()
    lines = (re.sub(r"^(\w+=\S* )*(\.venv/bin/)?", "", line) for line in lines)
    return [shlex.split(line, comments=True) for line in lines if line.split()[: len(start)] == list(start)]
