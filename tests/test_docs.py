"""The manual's snippets run, its commands parse, and its links lead somewhere."""

import enum
import importlib
import inspect
import operator
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
import typer

from jaxsim.cli import app

pytestmark = pytest.mark.slow

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCED = re.compile(r"^```([^\n]*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def blocks(page, *languages):
    """Each with blank lines before it, so that an error names its line in the page."""
    text = page.read_text()
    found = [block for block in FENCED.finditer(text) if block[1] in languages]
    return ["\n" * text.count("\n", 0, block.start(2)) + block[2] for block in found]


def prose(page):
    return FENCED.sub("", page.read_text())


def each_of(paths):
    return pytest.mark.parametrize("path", list(paths), ids=lambda path: path.name)


@each_of(page for page in PAGES if blocks(page, "python"))
def test_python_blocks_run_in_order(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for block in blocks(path, "python"):
        exec(compile(block, str(path), "exec"), names)


@each_of(page for page in PAGES if blocks(page, 'python title="sketch"'))
def test_sketches_compile_and_their_imports_exist(path):
    for block in blocks(path, 'python title="sketch"'):
        compile(block, str(path), "exec")
        exec("\n".join(re.findall(r"^(?:from|import) jaxsim[^(\n]*$", block, re.MULTILINE)), {})


@each_of(sorted((ROOT / "examples").glob("*.py")))
def test_examples_run(path, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [str(path)])
    runpy.run_path(str(path), run_name="__main__")
    assert capsys.readouterr().out


def parse(arguments):
    group = typer.main.get_command(app)
    name, command, rest = group.resolve_command(typer.Context(group), arguments)
    return command.make_context(name, rest)


@each_of(PAGES)
def test_commands_parse(path):
    for block in blocks(path, "sh", "console"):
        for line in re.findall(r"^(?:\$ )?(?:\.venv/bin/)?jaxsim (.*)", block.replace("\\\n", " "), re.MULTILINE):
            if "--help" not in line:
                parse(shlex.split(re.split(r" [|>] ", line)[0], comments=True))


def test_a_wrong_flag_does_not_parse():
    assert parse(["network", "--gpus", "8"]).params["gpus"] == 8
    with pytest.raises(Exception, match="No such option"):
        parse(["network", "--gpus", "8", "--ports", "64"])


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_of(PAGES)
def test_links_resolve(path):
    for target in re.findall(r"\]\((?!https?://)([^)\s]+)\)", prose(path)):
        name, _, anchor = target.partition("#")
        linked = path.parent / name if name else path
        assert linked.exists(), target
        assert not anchor or anchor in anchors(linked), target


@each_of(PAGES)
def test_the_scripts_that_a_page_names_exist(path):
    for script in re.findall(r"\b(?:benchmarks|examples|tests)/\w+\.(?:py|toml)\b", path.read_text()):
        assert (ROOT / script).exists(), script


def api_names():
    """Each module of the API page, with the names that it lists."""
    _, *sections = re.split(r"^## `(.*)`$", (ROOT / "docs" / "api.md").read_text(), flags=re.MULTILINE)
    for name, section in zip(sections[::2], sections[1::2], strict=True):
        listed = re.findall(r"`([\w.]+)`", " ".join(re.findall(r"^\|([^|]*)", section, re.MULTILINE)))
        yield importlib.import_module(name), listed


def test_the_api_page_names_what_exists_and_all_that_is_exported():
    for module, listed in api_names():
        operator.attrgetter(*listed)(module)
        if module.__name__ in ("jaxsim", "jaxsim.fit", "jaxsim.report"):
            assert {each for each in module.__all__ if not inspect.ismodule(getattr(module, each))} <= set(listed)


def test_every_public_function_and_class_documents_each_argument():
    undocumented = []
    for module, listed in api_names():
        for name in listed:
            public = operator.attrgetter(name)(module)
            if not callable(public) or (isinstance(public, type) and issubclass(public, Exception | enum.Enum)):
                continue
            described = re.findall(r"^ +\**(\w+):", inspect.getdoc(public) or "", re.MULTILINE)
            arguments = inspect.signature(public).parameters.keys() - {"self"}
            undocumented += [f"{name}({each})" for each in sorted(arguments - {*described})]
    assert not undocumented, ", ".join(undocumented)
