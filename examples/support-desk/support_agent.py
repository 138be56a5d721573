"""Talks to a customer: `support_agent.py [ID]`. Two patterns stand in for a language model."""

import re
import sys

from agent_reach_sdk import Agent, TaskContext

support = Agent(agent_id=sys.argv[1] if len(sys.argv) > 1 else "support-1")


# Idempotent, so that the mesh may replay it: its only write is a nested call, which is made once.
@support.skill("desk.chat", scope="write", idempotent=True, allowed_callers=["*"])
def chat(ctx: TaskContext, text: str):
    """Answer one message of a customer."""
    if "report" not in text.lower():
        yield "Noted. Ask me for a sales report."
        return
    said = " ".join([*(turn.payload["text"] for turn in ctx.history), text])
    addresses = re.findall(r"[\w.+-]{1,64}@[\w.-]{0,250}\w", said)
    to = addresses[-1] if addresses else ctx.ask("Where shall I send it?", schema=str)

    export = ctx.invoke_skill("desk.sales_report")
    export.wait_result()
    [report] = export.files.values()
    yield f"The report has {report.size // 1_000_000} MB. "
    ctx.invoke_skill("desk.send_mail", {"to": to}, files=[report]).wait_result()
    yield f"I have sent it to {to}. "

    if ctx.ask("Do you want a copy here too?", schema=bool):
        ctx.attach(report)
    yield "Goodbye."


support.connect().register()
print(f"{support.agent_id} is ready", flush=True)
support.serve()
