"""docs/configuration.md against the settings classes."""

import importlib
import re

import pytest

from reach_cli.local.mesh import SERVICES
from reach_server.settings import ServiceSettings
from tests.deploy.manifests import ROOT


def documented(heading):
    sections = (ROOT / "docs/configuration.md").read_text().split("\n## ")
    (section,) = [each for each in sections if each.lower().startswith(heading)]
    first_cells = re.findall(r"^\|([^|]*)\|", section, re.MULTILINE)
    return set(re.findall(r"REACH_\w+", " ".join(first_cells)))


def variables(settings):
    return {f"REACH_{field.upper()}" for field in settings.model_fields}


def settings_classes(service):
    folder = ROOT / "services" / service
    for path in folder.rglob("*.py"):
        for name in re.findall(r"^class (\w+)\(.*Settings\b", path.read_text(), re.MULTILINE):
            module = ".".join(path.relative_to(folder).with_suffix("").parts)
            yield getattr(importlib.import_module(module), name)


def test_the_common_table_lists_exactly_the_common_settings():
    assert documented("every service") == variables(ServiceSettings)


@pytest.mark.parametrize("service", SERVICES)
def test_a_services_table_lists_exactly_its_own_settings(service):
    own = set().union(*map(variables, settings_classes(service)))
    assert documented(service) == own - variables(ServiceSettings)
