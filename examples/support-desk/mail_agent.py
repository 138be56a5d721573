"""Stands in for a mail server: what it sends lands in ./outbox."""

import uuid
from pathlib import Path

from agent_reach_sdk import Agent, TaskContext

mail = Agent(agent_id="mail")


@mail.skill("desk.send_mail", scope="write", require_permission=True, allowed_callers=["support-*"])
def send_mail(ctx: TaskContext, to: str) -> None:
    """Send the files that were passed. Every run sends a message."""
    message = Path("outbox", uuid.uuid4().hex)
    message.mkdir(parents=True)
    (message / "to").write_text(to, encoding="utf-8")
    for name in ctx.files:
        ctx.download(name, message)


mail.connect().register()
print("mail is ready", flush=True)
mail.serve()
