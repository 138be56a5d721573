"""docs/guarantees.md names only what exists."""

import re
from pathlib import Path

from chaos.checker import CHECKS
from chaos.scenarios import SCENARIOS

TESTS = Path(__file__).parent.parent
PAGE = (TESTS.parent / "docs" / "guarantees.md").read_text("utf-8")


def test_every_test_that_it_names_exists():
    sources = "".join(path.read_text("utf-8") for path in TESTS.rglob("test_*.py"))
    named = set(re.findall(r"`(test_\w+)`", PAGE))
    assert named
    assert named - set(re.findall(r"def (test_\w+)", sources)) == set()


def test_it_names_every_check_and_scenario():
    names = [*(check.__name__ for check in CHECKS), *SCENARIOS]
    assert [name for name in names if f"`{name}`" not in PAGE] == []
