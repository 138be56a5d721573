"""The manual's first example runs as written."""

import re
from pathlib import Path


def test_the_first_example_prints_a_forecast(mesh, unique, monkeypatch, capsys):
    manual = (Path(__file__).parents[2] / "docs" / "sdk.md").read_text()
    example = re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1]
    for name in ("analyst", "report-agent", "trend_forecast"):  # The mesh is shared.
        example = example.replace(f'"{name}"', f'"{unique(name)}"')
    monkeypatch.setenv("REACH_ADDRESS", mesh.address)
    monkeypatch.setenv("REACH_TOKEN", mesh.admin_token)

    exec(example, {})

    assert capsys.readouterr().out == "{'region': 'south', 'weeks': 3, 'growth': 0.04}\n"
