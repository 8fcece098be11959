"""The Python blocks of the README and the docs run, each page as one script."""

import re
from pathlib import Path

import pytest

import diskvjp

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"(<!-- needs a server -->\n)?```python\n(.*?)```", re.DOTALL)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_blocks_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {}
    for needs_server, code in BLOCK.findall(page.read_text()):
        program = compile(code, page.name, "exec")
        if not needs_server:
            exec(program, names)
            printed = capsys.readouterr().out
            assert bool(printed) == ("print(" in code) and "nan" not in printed
            for promised in re.findall(r"print\(.*\)  # (\w+)$", code, re.MULTILINE):
                assert promised in printed.split()


def test_the_reference_has_every_public_name():
    documented = re.findall(r"::: diskvjp\.(\w+)", (ROOT / "docs" / "api.md").read_text())
    assert sorted(documented) == sorted(diskvjp.__all__)
