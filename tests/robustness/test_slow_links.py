"""An agent on the slowest link that is supported. Each transfer outlasts a ping and a lease."""

import pytest

from agentreach.wire.limits import MIB, SLOWEST_LINK_BYTES_PER_S
from chaos.outside import reaching_only
from chaos.proxy import Proxy

pytestmark = pytest.mark.slow

SIZE = 3 * MIB
WAIT_S = 120


@pytest.fixture(scope="module")
def mesh(new_mesh):
    with new_mesh(services=("registry", "router", "executor", "audit")) as mesh:
        yield mesh


def measure(text: str = "", size: int = 0):
    return [len(text), "x" * size]


@pytest.mark.parametrize("cargo", ["payload", "output", "dispatch", "result", "file"])
def test_large_data_crosses_a_slow_link_at_the_first_try(
    mesh, connect, offer, cargo, tmp_path, caplog
):
    inside = connect(mesh)
    near = offer(inside, measure, scope="read_only")
    with Proxy(mesh.address) as door, reaching_only(door.address):
        laptop = connect(mesh, door.address, heartbeat_interval=5)
        far = offer(laptop, measure, scope="read_only")
        door.bits_per_s = 8 * SLOWEST_LINK_BYTES_PER_S
        if cargo == "file":
            (tmp_path / "file").write_bytes(bytes(SIZE))
            assert laptop.upload(tmp_path / "file").size == SIZE
        else:
            caller, skill = (laptop, near) if cargo in ("payload", "output") else (inside, far)
            sent, back = (SIZE, 0) if cargo in ("payload", "dispatch") else (0, SIZE)
            task = caller.invoke_skill(skill, {"text": "x" * sent, "size": back})
            assert (task.wait_result(WAIT_S), task.attempt) == ([sent, "x" * back], 1)
        assert (door.ended, caplog.messages) == (0, [])
        laptop.close()
