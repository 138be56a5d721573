"""`reach secrets`."""

import subprocess

import pytest
from cryptography import x509

from reach_cli.local.authority import Authority
from reach_cli.main import run


def generate(folder, *options):
    return run(["secrets", str(folder), *map(str, options)])


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def certificate(path):
    return x509.load_pem_x509_certificate(path.read_bytes())


def test_the_files_are_private_and_ignored_by_git(tmp_path):
    subprocess.run(["git", "init", "--quiet", tmp_path], check=True)
    assert generate(tmp_path / "secrets") == 0
    readable = {path.name for path in tmp_path.glob("secrets/*") if path.stat().st_mode & 0o077}
    assert readable <= {".gitignore", "kustomization.yaml"}
    assert subprocess.check_output(["git", "status", "--porcelain"], cwd=tmp_path) == b""


def test_a_second_run_renews_certificates_and_tokens_and_keeps_the_rest(tmp_path):
    generate(tmp_path)
    before = contents(tmp_path)
    generate(tmp_path)
    changed = {name for name, content in contents(tmp_path).items() if content != before[name]}
    assert changed == {name for name in before if ".tls." in name or name.endswith(".token")}


def test_an_external_database_is_read_as_saved_and_kept(tmp_path):
    url, folder = "postgresql://reach:p%40ss@db.example.com/reach", tmp_path / "secrets"
    (tmp_path / "url").write_text(f"\ufeff{url}\r\n\r\n")
    generate(folder, "--database-url", tmp_path / "url", "--database-ca", Authority(tmp_path).file)
    generate(folder)
    assert (folder / "database.url").read_text() == url


def test_public_names_go_to_the_registry_and_the_gateway(tmp_path):
    generate(tmp_path, "--host", "Mesh.Example.com")
    holders = [
        path.name
        for path in sorted(tmp_path.glob("*.tls.crt"))
        if "mesh.example.com" in repr(certificate(path).extensions)
    ]
    assert holders == ["gateway.tls.crt", "registry.tls.crt"]


def test_a_ca_is_replaced_by_way_of_a_file_that_holds_both(tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    generate(old)
    generate(new)
    both = (new / "ca.crt").read_bytes() + (old / "ca.crt").read_bytes()
    (old / "ca.crt").write_bytes(both)
    assert generate(old) == 1, "the first certificate is the one that signs"
    (old / "ca.key").write_bytes((new / "ca.key").read_bytes())
    assert generate(old) == 0
    assert (old / "ca.crt").read_bytes() == both
    certificate(old / "client.tls.crt").verify_directly_issued_by(certificate(new / "ca.crt"))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--namespace", "My_Mesh"], "not a Kubernetes namespace"),
        (["--host", "https://mesh.example.com"], "a DNS name or an IP address"),
        (["--host", "mesh.example.com:443"], "a DNS name or an IP address"),
        (["--database-url", "-"], "give both"),
        (["--database-url", "postgresql://a:b@c/d", "--database-ca", "x"], "a file that holds"),
        (["--database-url", __file__, "--database-ca", __file__], "one postgresql:// URL"),
    ],
)
def test_a_wrong_option_is_named_and_nothing_is_written(tmp_path, capsys, options, cause):
    assert generate(tmp_path, *options) == 1
    assert cause in capsys.readouterr().err
    assert contents(tmp_path) == {}


def test_an_overlays_own_folder_is_not_overwritten(tmp_path):
    (tmp_path / "kustomization.yaml").write_text("mine")
    assert generate(tmp_path) == 1
    assert contents(tmp_path) == {"kustomization.yaml": b"mine"}
