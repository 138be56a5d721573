import json
import subprocess
import sys

SCRIPT = """
import logging
from grpc._cython import cygrpc
from reach_server import logs

logs.configure("executor", "info")
for event, error in (("client gone", cygrpc.ExecuteBatchError), ("bug", ValueError)):
    logging.getLogger(cygrpc.__name__).error(event, exc_info=error())
"""


def test_a_reply_to_a_client_that_left_is_not_logged_but_other_errors_of_grpc_are():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, check=True)
    assert [json.loads(line)["event"] for line in done.stderr.splitlines()] == ["bug"]
