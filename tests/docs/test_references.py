"""What the pages point at exists: links, files, commands, options and variables."""

import os
import re
from functools import cache
from pathlib import Path
from urllib.parse import urlsplit

from reach_cli.main import COMMANDS, run
from tests.cli.programs import ROOT
from tests.docs.pages import PAGES, anchors, blocks, code_spans, links

PRODUCT = ("agents", "cli", "libs", "sdk", "services")
FOLDERS = (*PRODUCT, "bench", "chaos", "deploy", "protos", "tests", "tools")


def code(page):
    """Each span of inline code, and each line of a script."""
    scripts = [block.text.replace("\\\n", "") for block in blocks(page) if block.language == "sh"]
    return code_spans(page) + [line for script in scripts for line in script.splitlines()]


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = os.path.normpath(Path(page).parent / path) if path else page
    return (ROOT / target).exists() and (not anchor or anchor in anchors(target))


def test_every_link_leads_to_a_file_and_a_heading():
    local = [(page, link) for page in PAGES for link in links(page) if not urlsplit(link).scheme]
    assert [each for each in local if not leads_somewhere(*each)] == []


def test_the_readme_leads_to_every_page_of_the_manual():
    assert {page for page in PAGES if page.startswith("docs/")} <= set(links("README.md"))


def test_the_map_for_contributors_names_only_files_that_exist():
    paths = [s for s in code_spans("docs/architecture.md") if re.fullmatch(r"\w[\w/*]*(/|\.py)", s)]
    found = [path for top in FOLDERS for path in (ROOT / top, *(ROOT / top).rglob("*"))]
    assert paths
    assert [path for path in paths if not any(real.match(path) for real in found)] == []


def test_every_command_has_the_options_that_it_is_shown_with(capsys):
    @cache
    def options(command):
        assert run([*command.split(), "--help"]) == 0, f"there is no `reach {command}`"
        return set(re.findall(r"(?<!\S)--?[a-z][\w-]*", capsys.readouterr().out))

    wrong = []
    for page in PAGES:
        for call in re.findall(r"(?<![\w-])reach ([a-z][^#&|;)`\n]*)", "\n".join(code(page))):
            words = call.partition(" -- ")[0].split()
            command = " ".join(words[:2]) if " ".join(words[:2]) in COMMANDS else words[0]
            shown = {word for word in words if re.match("--?[a-z]", word)}
            wrong += [(page, command, option) for option in shown - options(command)]
    assert wrong == []


def test_every_variable_is_a_setting_or_in_the_code():
    def variables(*texts):
        return set(re.findall(r"REACH_[A-Z_]*[A-Z]\b", "\n".join(texts)))

    # tests/deploy/test_configuration.py holds that page to the settings classes.
    known = variables(*code_spans("docs/configuration.md"))
    known |= variables(
        *(f.read_text("utf-8") for top in PRODUCT for f in (ROOT / top).rglob("*.py"))
    )
    assert {page: wrong for page in PAGES if (wrong := variables(*code(page)) - known)} == {}
