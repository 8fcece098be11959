"""The Python blocks of the README and the docs run, each page as one script.

A `text` block that follows one is its output, and `print(...)  # word` promises that word.
"""

import re
import subprocess
from pathlib import Path

import pytest

import diskvjp

ROOT = Path(__file__).parents[1]
PYTHON = re.compile(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", re.DOTALL)
SHELL = re.compile(r"```sh\n(.*?)```", re.DOTALL)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def pages_with(block):
    pages = [page for page in PAGES if block.search(page.read_text())]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def wording(output):
    """Return the words without lines of source and figures, which depend on JAX's version."""
    figure = r"\S+:\d+|-?\d[\d,.]*(e[-+]\d+)?( (B|KiB|MiB|GiB)\b)?"
    return re.sub(figure, "#", output).split()


@pages_with(PYTHON)
def test_blocks_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {}
    for code, shown in PYTHON.findall(page.read_text()):
        exec(compile(code, page.name, "exec"), names)
        printed = capsys.readouterr().out
        assert bool(printed) == ("print(" in code) and "nan" not in printed
        for promised in re.findall(r"print\(.*\)  # (\S+)$", code, re.MULTILINE):
            assert promised in printed.split()
        if shown:
            assert wording(printed) == wording(shown)


@pages_with(SHELL)
def test_shell_blocks_parse_and_name_scripts_that_exist(page):
    for code in SHELL.findall(page.read_text()):
        subprocess.run(["bash", "-n"], input=code, text=True, check=True)
        for script in re.findall(r"examples/\w+\.py", code):
            assert (ROOT / script).exists()


def test_the_reference_has_every_public_name():
    documented = re.findall(r"::: diskvjp\.(\w+)", (ROOT / "docs" / "api.md").read_text())
    assert sorted(documented) == sorted(diskvjp.__all__)
