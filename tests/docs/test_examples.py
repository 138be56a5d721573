"""Every fenced block of every page runs as it stands, unless one of the two tables names it.

The pages share one `reach dev` and leave their documents in it, as they would for a reader.
"""

from contextlib import contextmanager

import pytest

from tests.a2a_bridge.test_attach import remote  # noqa: F401
from tests.cli.programs import ROOT
from tests.docs import samples
from tests.docs.pages import PAGES, Block, blocks
from tests.docs.reader import commands
from tests.docs.scenes import SCENES, plain

# Both tables know a block by its page and by how it begins.
SAMPLES = {
    ("docs/chains.md", "skill: shop.charge"): samples.compensated_step,
    ("docs/kubernetes.md", "configMapGenerator"): samples.overlay_addition,
    ("docs/mcp.md", '{"mcpServers"'): samples.mcp_client_settings,
    ("docs/observability.md", "SERVICE"): samples.status_table,
    ("docs/observability.md", "SPAN"): samples.trace_table,
    ("docs/protocol.md", "event: progress"): samples.event_stream,
    ("docs/skills.md", '{"truncated"'): samples.truncated_output,
    ("docs/skills.md", '{"enabled"'): samples.callable_json,
}
# Why not, or the test that does the same and is too slow to do twice.
NOT_RUN = {
    ("README.md", "make demo"): "tests/cli/test_demo.py",
    ("README.md", "from agent_reach_sdk"): "tests/cli/test_dev.py",
    ("docs/architecture.md", "SDK, generated stubs"): "a drawing",
    ("docs/ask.md", "REACH_PLANNER_URL="): "needs a served model",
    ("docs/kubernetes.md", "docker build"): "needs a cluster",
    ("docs/kubernetes.md", "reach secrets deploy/k8s/overlays/production"): "needs a cluster",
    ("docs/kubernetes.md", "kubectl -n agent-reach create secret"): "needs a cluster",
    ("docs/kubernetes.md", "kubectl label namespace"): "needs a cluster",
    ("docs/observability.md", "OTEL_EXPORTER_OTLP_ENDPOINT="): "tests/observability/test_traces.py",
    ("docs/observability.md", "prometheus --config"): "scrapes the default ports",
    ("docs/operations.md", "kubectl -n agent-reach port-forward"): "needs a cluster",
    ("docs/operations.md", "kubectl -n agent-reach scale"): "needs a cluster",
    ("docs/operations.md", "peer()"): "needs a cluster",
    ("docs/operations.md", "for s in audit"): "needs a cluster",
    ("docs/performance.md", "make bench"): "a measurement",
    ("docs/performance.md", ".venv/bin/python -m bench"): "a measurement",
    ("docs/protocol.md", "make stubs"): "tests/polyglot/test_examples.py",
    ("docs/protocol.md", "reach check-agent"): "tests/polyglot/test_check_agent.py",
    ("docs/search.md", "make eval"): "a measurement",
    ("docs/testing.md", "reach init"): "tests/cli/test_first_steps.py",
    ("examples/chain/README.md", "python shop.py"): "tests/chains/test_example.py",
    ("examples/support-desk/README.md", "python data_"): "tests/talk/test_support_desk.py",
    ("examples/support-desk/README.md", "reach call"): "tests/talk/test_support_desk.py",
}
BLOCKS = [block for page in PAGES for block in blocks(page)]


def is_named(block, key):
    return block.page == key[0] and block.text.lstrip().startswith(key[1])


def entry(table, block):
    return next((value for key, value in table.items() if is_named(block, key)), None)


RUN = [block for block in BLOCKS if not entry(NOT_RUN, block)]


@pytest.mark.parametrize("page", dict.fromkeys(block.page for block in RUN))
def test_the_page_works_as_written(page, reader, request):
    with contextmanager(SCENES.get(page, plain))(reader, request):
        for block in (block for block in RUN if block.page == page):
            print(f"following {block}")
            if check := entry(SAMPLES, block):
                check(reader, block.text)
            else:
                reader.follow(block)


def test_the_tables_name_only_blocks_and_tests_that_exist():
    assert [key for key in SAMPLES | NOT_RUN if not any(is_named(b, key) for b in BLOCKS)] == []
    tests = [why for why in NOT_RUN.values() if why.startswith("tests/")]
    assert [test for test in tests if not (ROOT / test).exists()] == []


def test_the_scripts_that_are_not_run_are_whole_commands():
    for block in BLOCKS:
        if block.language == "sh" and block not in RUN:
            assert commands(block.text), block


@pytest.mark.parametrize(
    ("language", "text"),
    [
        ("sh", "false | cat\n"),
        ("sh", "echo $UNSET_BY_THE_PAGE\n"),
        ("sh", "echo one  # → two\n"),
        ("sh", "echo one; echo two\n# → two\n# → one\n"),
        ("python", "print(1)  # → 2\n"),
        ("yaml", "route: {name: aimless}\n"),
        ("toml", "nobody = 'runs this'\n"),
    ],
)
def test_a_wrong_block_fails(reader, language, text):
    with pytest.raises(AssertionError):
        reader.follow(Block("page.md", 1, language, text))
