import pytest
import yaml

from tests.deploy.apiserver import running_apiserver
from tests.deploy.manifests import ROOT


@pytest.fixture(scope="package")
def apiserver(etcd, tmp_path_factory):
    with running_apiserver(tmp_path_factory.mktemp("apiserver"), etcd.address) as server:
        server.apply([yaml.safe_load((ROOT / "tests/deploy/servicemonitor-crd.yaml").read_text())])
        server.kubectl("wait", "--for=condition=Established", "--all", "crd")
        yield server
