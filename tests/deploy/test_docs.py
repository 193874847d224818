"""Runs the sh, python and c blocks of the README and the guides, and follows their links.

A page's blocks run in order, each as a program, in one scratch folder and with one private broker.
HTML comments just above a fence change that:

    <!-- not run: REASON -->
    <!-- continues -->      one program with the page's previous block of that language
    <!-- file: NAME -->     saved under that name, not run
    <!-- background -->     left running while the later blocks run
    <!-- setup
    LINES
    -->                     hidden lines that go first
"""

import importlib.util
import re
import sys
import textwrap
from dataclasses import dataclass

import pytest
from support.build import ROOT, built
from support.shell import run

BLOCK = re.compile(
    r"(?P<marks>(?:^ *<!--(?:(?!-->).)*-->\s*\n)*)^ *```(?P<language>\w*)\n(?P<code>.*?)^ *```$",
    re.M | re.S,
)
SUFFIXES = {"sh": "sh", "bash": "sh", "python": "py", "c": "c"}


@dataclass
class Program:
    file: str
    code: str
    mode: str  # "run", "background" or "file"


def programs_of(text):
    programs = []
    for block in BLOCK.finditer(text):
        suffix = SUFFIXES.get(block["language"])
        line = text.count("\n", 0, block.start("code"))
        program = Program(f"line_{line}.{suffix}", textwrap.dedent(block["code"]), "run")
        for mark in re.findall(r"<!--(.*?)-->", block["marks"], re.S):
            if re.fullmatch(r" not run: \S.*", mark, re.S):
                program.mode = "skip"
            elif mark.strip() in ("continues", "background"):
                program.mode = mark.strip()
            elif mark.startswith(" file: "):
                program.file, program.mode = mark.split()[1], "file"
            elif mark.startswith(" setup\n"):
                program.code = textwrap.dedent(mark.removeprefix(" setup\n")) + program.code
            elif suffix:
                raise ValueError(f"line {line}: unknown mark <!--{mark}-->")
        if program.mode == "continues":
            [p for p in programs if p.file.endswith(f".{suffix}")][-1].code += program.code
        elif program.mode == "file" or (suffix and program.mode != "skip"):
            programs.append(program)
    return programs


def command_for(file, folder):
    if file.endswith(".py"):
        return [sys.executable, file]
    if file.endswith(".sh"):
        return ["bash", "-euo", "pipefail", file]
    library = built("libclient/libtstage.so").parent
    flags = [f"-I{ROOT}/libclient/include", f"-L{library}", "-ltstage"]
    program = folder / file.removesuffix(".c")
    run("cc", "-Wall", "-Werror", folder / file, "-o", program, *flags, f"-Wl,-R{library}")
    return [program]


def run_page(text, folder, spawn):
    for name in ("deploy", "examples", "tests"):
        (folder / name).symlink_to(ROOT / name)
    background = []
    for program in programs_of(text):
        if "torch" in program.code and not importlib.util.find_spec("torch"):
            pytest.skip("the rest of the page needs torch")
        (folder / program.file).write_text(program.code)
        if program.mode == "background":
            background.append(spawn(*command_for(program.file, folder), cwd=folder, stdout=None))
        elif program.mode == "run":
            run(*command_for(program.file, folder), cwd=folder, input="", timeout=120)
    assert not any(process.poll() for process in background), "a background block failed"


PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


@pytest.mark.parametrize(
    "page", [page for page in PAGES if programs_of(page.read_text())], ids=lambda page: page.name
)
def test_code_of_the_page_runs(page, served, spawn, tmp_path):
    run_page(page.read_text(), tmp_path, spawn)


def test_marks_are_obeyed_and_a_failing_block_is_noticed(spawn, tmp_path):
    page = textwrap.dedent("""\
        <!-- not run: it fails -->
        ```sh
        false
        ```
        <!-- file: given.txt -->
        ```text
        two
        ```
        <!-- setup
        word = "one"
        -->
        ```python
        word += open("given.txt").read()
        ```
        1. In a list:
           <!-- continues -->
           ```python
           raise SystemExit(word.upper())
           ```
        """)
    with pytest.raises(AssertionError, match="ONETWO"):
        run_page(page, tmp_path, spawn)


def prose_of(page):
    return BLOCK.sub("", page.read_text())


def anchors_of(page):
    """The names that GitHub gives to the headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in PAGES:
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose_of(page)):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {link}")
    assert broken == []
