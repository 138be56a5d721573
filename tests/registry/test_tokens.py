import json
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec

from agentreach.wire.errors import ReachError
from reach_server.tokens import SigningKey
from tests.support.client import Client, refused
from tests.support.waiting import until


def accepted(client):
    try:
        return client.Discover().caller
    except ReachError as error:
        if error.reason != "UNAUTHENTICATED":
            raise
        return None


def test_a_revoked_token_fails_on_every_replica_and_is_never_audited(first, second, unique):
    name = unique("agent")
    one, two = (first.IssueToken(subject=name) for _ in range(2))
    with refused("PERMISSION_DENIED"):
        first.using(one.token).RevokeToken(token_id=two.identity.token_id)
    first.using(one.token).RevokeToken(token_id=one.identity.token_id)
    assert not accepted(first.using(one.token))
    until(lambda: not accepted(second.using(one.token)))
    assert accepted(second.using(two.token)).subject == name
    first.RevokeToken(subject=name)
    assert accepted(second.using(second.IssueToken(subject=name).token))
    assert not accepted(second.using(two.token))
    until(lambda: len(first.Query(kind="token", agent_id=name).records) == 6)
    assert one.token.rpartition(".")[2] not in str(first.Query(kind="token"))


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"subject": ""}, "INVALID_ARGUMENT"),
        ({"roles": ["admn"]}, "INVALID_ARGUMENT"),
        ({"roles": ["owner:"]}, "INVALID_ARGUMENT"),
        ({"kind": "robot"}, "INVALID_ARGUMENT"),
        ({"lifetime_s": 2**32 - 1}, "INVALID_ARGUMENT"),
        ({"provides": [f"skill_{n}" for n in range(1000)]}, "TOO_LARGE"),
    ],
)
def test_a_token_that_could_not_work_is_not_issued(first, fields, reason):
    with refused(reason):
        first.IssueToken(**{"subject": "someone", **fields})


def test_an_owner_issues_only_provider_tokens_under_unclaimed_names(first, holder, unique):
    team, free, taken, routed = map(unique, ("team", "free", "taken", "routed"))
    owner, provides = holder("owner", roles=[f"owner:{team}.*"]), [f"{team}.a"]
    first.IssueToken(subject=taken)
    first.apply(f"route: {{name: {routed}, source: '{routed}-*', target_skill: payroll}}")
    owner.IssueToken(subject=free, provides=provides)
    first.apply(f"route: {{name: {free}, source: {free}, target_skill: payroll}}")
    owner.IssueToken(subject=free, provides=provides)
    for fields in (
        {"provides": [f"{team}*"]},
        {"roles": ["approver"]},
        {"kind": "human"},
        *({"subject": name} for name in (taken, f"{routed}-1", "admin", "reach-router", "sso:ann")),
    ):
        with refused("PERMISSION_DENIED"):
            owner.IssueToken(**{"subject": free, "provides": provides, **fields})
    with refused("PERMISSION_DENIED"):
        holder("rival", roles=["owner:rival.*"]).IssueToken(subject=free)


def test_an_owner_cannot_take_the_name_of_a_caller_a_person_or_a_leaver(first, holder, unique):
    team, leaver = unique("team"), unique("leaver")
    owner, provides = holder("owner", roles=[f"owner:{team}*"]), [f"{team}.a"]
    first.IssueToken(subject=f"{team}-caller")
    first.IssueToken(subject=f"{team}-lead", kind="human", provides=provides)
    first.IssueToken(subject=leaver)
    owner.IssueToken(subject=f"{team}-own", provides=provides)
    for revoked in (leaver, f"{team}-own"):
        first.RevokeToken(subject=revoked)
    for name in (f"{team}-caller", f"{team}-lead", leaver):
        with refused("PERMISSION_DENIED", "in use"):
            owner.IssueToken(subject=name, provides=provides)
    assert accepted(first.using(owner.IssueToken(subject=f"{team}-own").token))


def test_revoking_deregisters_the_processes_that_it_is_about(first, unique):
    name = unique("agent")
    one, two = (first.IssueToken(subject=name, provides=[name]) for _ in range(2))
    for instance, issued in (("one", one), ("two", two)):
        first.using(issued.token).Register(
            agent={"instance_id": instance, "skills": [{"name": name}]}
        )

    def listed():
        return [a.instance_id for a in first.ListAgents().agents if a.agent_id == name]

    first.RevokeToken(token_id=one.identity.token_id)
    assert listed() == ["two"]
    first.RevokeToken(subject=name)
    assert listed() == []


def test_the_signing_key_rotates_without_downtime(new_mesh, tmp_path):
    (key_file := tmp_path / "new.key").write_bytes(SigningKey().to_pem())
    with new_mesh(services=["registry"]) as mesh, Client(mesh.address, mesh.admin_token) as old:
        replica = mesh.add_replica("registry", REACH_SIGNING_KEY_FILE=str(key_file))
        replica.wait_ready()
        old_key = jwt.get_unverified_header(mesh.admin_token)["kid"]
        with Client(replica.address, mesh.admin_token) as new:
            token = new.IssueToken(subject="ann", roles=["admin"]).token
            until(lambda: accepted(old.using(token)))
            with refused("INVALID_ARGUMENT", "new key first"):
                old.RevokeToken(key_id=old_key)
            mesh["registry"].stop()
            new.using(token).RevokeToken(key_id=old_key)
            assert accepted(new.using(token))
            assert not accepted(new)
        mesh["registry"].start()
        with refused("INVALID_ARGUMENT", "was retired"):
            mesh["registry"].wait_ready()


class Provider(HTTPServer):
    """An identity provider on loopback."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.fetches += 1
            self.send_response(200)
            self.end_headers()
            public = jwt.algorithms.ECAlgorithm.to_jwk(self.server.key.public_key(), as_dict=True)
            self.wfile.write(json.dumps({"keys": [public | {"kid": "k1"}]}).encode())

        def log_message(self, *_):
            pass

    def __init__(self, name):
        super().__init__(("127.0.0.1", 0), self.Handler)
        self.name, self.fetches = name, 0
        self.key = ec.generate_private_key(ec.SECP256R1())

    def token(self, key=None, algorithm="ES256", kid="k1", **claims):
        now = int(time.time())
        usual = {"iss": self.name, "aud": "mesh", "sub": "admin", "iat": now, "exp": now + 600}
        return jwt.encode(
            usual | claims, jwt.Key.load(key or self.key, algorithm), headers={"kid": kid}
        )


@pytest.fixture
def provider(first, unique):
    with Provider(unique("sso")) as provider:
        threading.Thread(target=provider.serve_forever, args=(0.01,)).start()
        first.apply(f"""
            issuer:
              name: {provider.name}
              issuer: {provider.name}
              audience: mesh
              jwks_url: http://127.0.0.1:{provider.server_port}/{provider.name}
              algorithms: [ES256]
              identities:
                - {{match: "system:serviceaccount:prod:bot", subject: bot, provides: ["bot.*"]}}
                - {{match: "*", claims: {{groups: sre}}, kind: human, roles: [auditor]}}
                - {{match: admin}}
        """)
        yield provider
        provider.shutdown()


def test_an_outside_token_is_only_what_the_mapping_says(first, holder, provider):
    posing = accepted(first.using(provider.token(roles=["admin"], provides=["*"], kind="human")))
    assert (posing.subject, posing.kind) == (f"{provider.name}:admin", "agent")
    assert not (*posing.roles, *posing.provides)
    assert accepted(first.using(provider.token(groups=["dev", "sre"]))).roles == ["auditor"]
    bot = provider.token(sub="system:serviceaccount:prod:bot")
    identity = holder("router", roles=["service"]).VerifyToken(token=bot).identity
    assert (identity.subject, identity.provides) == ("bot", ["bot.*"])
    first.RevokeToken(token_id=identity.token_id)
    assert not accepted(first.using(bot))
    token = provider.token()
    assert accepted(first.using(token))
    first.DeleteDocument(kind="issuer", name=provider.name)
    assert not accepted(first.using(token))


def test_issuer_audience_algorithm_and_key_are_pinned(first, provider):
    started = time.monotonic()
    for wrong in (
        {"iss": "another"},
        {"aud": "another"},
        {"sub": "unmapped"},
        {"exp": int(time.time()) - 5},
        {"exp": None},
        {"key": "s" * 32, "algorithm": "HS256"},
        {"key": ec.generate_private_key(ec.SECP256R1())},
        *({"kid": f"unknown-{n}"} for n in range(20)),
    ):
        assert not accepted(first.using(provider.token(**wrong))), wrong
    assert accepted(first.using(provider.token()))
    assert provider.fetches <= 1 + (time.monotonic() - started) / 5


def test_an_anchor_never_moves_back(new_mesh):
    with (
        new_mesh(services=["registry"], etcd=None) as mesh,
        Client(mesh.address, mesh.token("audit", roles=["service"])) as audit,
    ):
        assert not audit.GetAnchor().HasField("anchor")
        audit.PutAnchor(anchor={"sequence": 5, "hash": "five"})
        audit.PutAnchor(anchor={"sequence": 4, "hash": "four"})
        assert audit.GetAnchor().anchor.hash == "five"
        with refused("PERMISSION_DENIED"):
            audit.using(mesh.admin_token).PutAnchor(anchor={"sequence": 6})
