"""The manual agrees with the product: its command lines parse, its links lead somewhere, its flags are today's."""

import re
import shlex
from pathlib import Path

import flag_reference
import pytest

from gapsum import GapsumError
from gapsum.commands.settings import flag_of, setting_specs
from gapsum.commands.table import COMMANDS, command_name, load, parse

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
PACKAGES = ("gapsum", "pretrain", "finetune", "tokenizer", "cluster")
BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose_of(page):
    return BLOCK.sub("", page.read_text("utf-8"))


def command_lines(script):
    """The arguments after each `gapsum` of a shell script, with its variables filled in."""
    variables = dict(re.findall(r'^(\w+)="([^"]*)"$', script, re.MULTILINE))
    script = re.sub(r"\$(\w+)", lambda name: variables.get(name[1], name[0]).replace("\n", " "), script)
    for line in script.replace("\\\n", " ").splitlines():
        if not re.search(r"(^|\s)gapsum\s", line):
            continue
        lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        pieces = [[]]
        for word in lexer:
            if set(word) <= set("|&;<>"):
                pieces.append([])
            else:
                pieces[-1].append(word)
        yield from (words[words.index("gapsum") + 1 :] for words in pieces if "gapsum" in words)


def check_whole(arguments):
    _, settings = parse(arguments)
    if arguments[0] in ("submit", "plan"):
        check_whole(settings.command)


def check_fragment(arguments):
    """In a sentence, a command may stand without its required arguments, and a flag without its value."""
    if (name := command_name(arguments)) is None:
        assert arguments[0] in {"--help", "--version", "COMMAND", *(name.split()[0] for name in COMMANDS)}
        return
    if "--" in arguments:
        end = arguments.index("--")
        arguments, inner = arguments[:end], arguments[end + 1 :]
        if inner not in ([], ["..."]):
            check_whole(inner)
    flags = {flag_of(prefix + spec.name) for spec in setting_specs(load(name).settings) for prefix in ("", "no_")}
    assert {word.partition("=")[0] for word in arguments if word.startswith("--")} <= {*flags, "--help", "--config"}


@each_page
def test_every_command_line_parses(page):
    for language, script in BLOCK.findall(page.read_text("utf-8")):
        if language in ("sh", "bash", "console"):
            for arguments in command_lines(script):
                check_whole(arguments)
    for span in re.findall(r"`([^`]+)`", prose_of(page)):
        for arguments in command_lines(span.replace("\n", " ")):
            check_fragment(arguments)


@pytest.mark.parametrize(
    "script",
    [
        'FLAGS="--out o\n  --lr 1"\ngapsum pretrain shards $FLAGS',
        "$ gapsum baseline lead a.jsonl | gapsum evaluate --jsn > scores",
        "gapsum submit slurm --nodes 2 \\\n  -- pretrain shards  # --out run",
        "srun --nodes 2 gapsum pretrian shards --out run",
    ],
)
def test_a_wrong_command_line_would_be_found(script):
    with pytest.raises(GapsumError):
        for arguments in command_lines(script):
            check_whole(arguments)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links_of(page):
    targets = (target.partition("#") for target in re.findall(r"\]\(([^)]+)\)", prose_of(page)) if "://" not in target)
    return [((page.parent / path).resolve() if path else page, anchor) for path, _, anchor in targets]


@each_page
def test_every_relative_link_leads_to_a_file_and_a_heading(page):
    links = links_of(page)
    assert [path for path, _ in links if not path.exists()] == []
    assert [(path, anchor) for path, anchor in links if anchor and anchor not in anchors_of(path)] == []


def test_the_readme_links_every_page():
    assert set(PAGES[1:]) <= {path for path, _ in links_of(PAGES[0])}


@each_page
def test_every_source_file_that_a_page_names_exists(page):
    named = re.findall(rf"`((?:{'|'.join(PACKAGES)}|tests)/[\w/]+(?:\.py|\.cpp|/))`", prose_of(page))
    assert [path for path in named if not (ROOT / path).exists()] == []


def test_every_page_that_the_source_names_exists():
    files = [ROOT / "Makefile", *ROOT.glob("examples/*")]
    files += [file for package in PACKAGES for kind in ("py", "toml") for file in ROOT.glob(f"{package}/**/*.{kind}")]
    named = {path for file in files for path in re.findall(r"\bdocs/[\w/-]+\.md", file.read_text("utf-8"))}
    assert [path for path in named if not (ROOT / path).exists()] == []


def test_the_flag_reference_is_up_to_date():
    assert flag_reference.PAGE.read_text("utf-8") == flag_reference.page(), "Run `make docs`."
