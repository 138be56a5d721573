"""Changes to give to the task store."""

from agentreach.v1 import executor_pb2
from agentreach.wire.ids import new_id, now_ms
from reach_executor.core import admission, inputs
from reach_executor.core.transitions import step
from reach_executor.store.writer import Write
from reach_model.identity import Caller


def accepted(happening=None, origin=None, caller="c", skill="s", **fields):
    request = executor_pb2.SubmitRequest(skill=skill, **fields)
    task = admission.new_task(request, Caller(caller), None, new_id(), now_ms() * 1000)
    task.request = task.request.__replace__(origin=origin)
    return Write(step(task, happening or inputs.Queued(), now_ms() * 1000), True)
