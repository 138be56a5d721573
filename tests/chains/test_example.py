"""examples/chain, through the command line."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

from reach_cli.main import run
from tests.cli.programs import ROOT, Program
from tests.support.waiting import until

EXAMPLE = ROOT / "examples/chain"


def test_the_example_orders_rolls_back_and_resumes(mesh, admin, tmp_path, monkeypatch, capsys):
    for name, value in mesh.env.items():
        monkeypatch.setenv(name, value)

    def reach(*arguments, approving=False):
        def approve():
            waiting = lambda: [a for a in admin.ListApprovals().approvals if "shop" in a.skill]  # noqa: E731
            admin.Decide(task_id=until(waiting)[0].task_id, approve=True)

        with ThreadPoolExecutor() as pool:
            approved = pool.submit(approve if approving else int)
            status = run(list(arguments))
            approved.result()
        return status, *capsys.readouterr()

    def order(approving=True, **fields):
        payload = json.dumps({"product": "teapot", "city": "Lisbon", **fields})
        return reach("call", "shop.order", "--payload", payload, approving=approving)

    with Program([sys.executable, EXAMPLE / "shop.py"], tmp_path / "log", mesh.env) as shop:
        shop.wait_for("shop is ready")
        assert reach("apply", "-f", str(EXAMPLE))[0] == 0
        assert "stock, quote, reserve, charge, ship" in reach("get", "chains")[1]

        status, _, shown = order(city="Atlantis", units=5)
        assert status == 1
        assert "succeeded\n  undone: charge\n  undone: reserve\nerror: NO_COURIER" in shown
        status, _, again = reach("task", "resume", shown.split()[1], approving=True)
        assert (status, "quote" in again, "undone: reserve" in again) == (1, False, True)

        assert json.loads(order(units=5)[1]).keys() == {"ordered", "charge_id"}
        assert json.loads(order(approving=False)[1]) == {"ordered": False}
        shop.process.terminate()
        shop.wait()
