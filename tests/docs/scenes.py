"""What a page takes for granted, such as a model or a server of the reader's own.

Each scene sets that up, yields while the page is followed, and then checks what the page's code
did without printing it.
"""

import io
import json
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import TypedDict

from agent_reach_sdk import Agent
from agent_reach_sdk.testing import RecordingContext
from reach_cli.local.ports import free_block
from tests.docs.reader import reach
from tests.support.agents import http_endpoint
from tools.programs import find


def plain(reader, request):
    yield


def a2a(reader, request):
    remote = request.getfixturevalue("remote")
    remote.card.skills[0].id = "find_flights"
    del remote.card.skills[1:]
    reader.placeholders["https://agents.example.com/travel"] = remote.url
    script = "source ~/.agent-reach/dev/env; echo $REACH_HTTP $REACH_TOKEN"
    for pair in zip(("REACH_HTTP", "REACH_TOKEN"), reader.shell.run(script).split(), strict=True):
        request.getfixturevalue("monkeypatch").setenv(*pair)
    yield
    assert [message.parts[0].text for message in remote.messages] == ["Lisbon on Friday"]


class Ranking(TypedDict):
    regions: list[str]


def ask(reader, request):
    office, sent = reader.enter_context(Agent(agent_id="office")), []

    @office.skill(scope="read_only", allowed_callers=["*"])
    def slowest_regions(month: str) -> Ranking:
        """Find the regions with the slowest sales in a month."""
        return {"regions": [f"north in {month}"]}

    @office.skill(allowed_callers=["*"])
    def send_report(to: str, regions: list[str]):
        """Send a report on some regions to a department."""
        sent.append((to, regions))

    steps = [
        {"skill": "slowest_regions", "reason": "ranks them", "text": "of May", "uses": []},
        {"skill": "send_report", "reason": "mails them", "text": "to finance", "uses": [1]},
    ]
    ranked = {"regions": "steps.s1_slowest_regions.regions"}
    answers = {
        None: {"steps": steps},
        "slowest_regions": {"values": {"month": "May"}},
        "send_report": {"values": {"to": "finance"}, "inputs": ranked},
    }

    def model(_, body):
        skill = json.loads(json.loads(body)["messages"][1]["content"]).get("skill")
        return 200, json.dumps({"choices": [{"message": {"content": json.dumps(answers[skill])}}]})

    office.connect().register()
    reader.placeholders["http://127.0.0.1:8080/v1"] = reader.enter_context(http_endpoint(model))
    yield
    assert sent == [("finance", ["north in May"])]


def configuration(reader, request):
    first = free_block(2)
    reader.placeholders |= {":7800": f":{first}", "=7800": f"={first}", "=7801": f"={first + 1}"}
    yield


def conversations(reader, request):
    request.getfixturevalue("monkeypatch").setattr(sys, "stdin", io.StringIO("Q2\n"))
    yield


def files(reader, request):
    yield
    renders = iter([b"first", b"second"])

    def render_pdf():
        Path("render.pdf").write_bytes(next(renders))
        return "render.pdf"

    reader.names["render_pdf"] = render_pdf
    ctx = RecordingContext(skills={"send_mail": None})
    for _attempt in range(2):
        reader.names["mail_report"](ctx)
    assert [call.files for call in ctx.calls] == [{"report.pdf": b"first"}] * 2


def http(reader, request):
    mailer = reader.enter_context(http_endpoint(lambda *_: (200, '"sent"')))
    reader.placeholders["http://127.0.0.1:8400/run"] = mailer
    yield
    assert reach("call", "send_mail") == '"sent"\n'


def mcp(reader, request):
    """The gateway is the server at a URL. It answers only if the header holds the key."""
    gateway = reader.shell.run("(source ~/.agent-reach/dev/env; printf $REACH_HTTP)")
    reader.shell.run(f"export CRM_KEY={reach('token', 'visitor')}")
    reader.placeholders |= {
        "npx -y @modelcontextprotocol/server-everything": str(find("mcp-server-everything")),
        "https://tools.example.com": gateway,
    }
    yield
    assert "crm.greet" in reach("get", "skills")


def protocol(reader, request):
    reader.shell.run(f'PATH="{find("grpcurl").parent}:$PATH"')
    yield


def sdk(reader, request):
    printer = reader.enter_context(http_endpoint(lambda *_: (200, '"printed"')))
    reader.placeholders["http://127.0.0.1:8301"] = printer
    yield
    assert reach("call", "print_label") == '"printed"\n'


def search(reader, request):
    agent, messages = Agent(agent_id="traveller").connect(), []
    bank = reader.enter_context(Agent(agent_id="bank"))

    @bank.skill("money.convert", scope="read_only", allowed_callers=["traveller"])
    def convert(dollars: int) -> int:
        """Convert dollars to euros."""
        return dollars - 2

    def create(tools, **_):
        function = {"name": tools[0]["function"]["name"], "arguments": '{"dollars": 20}'}
        message = SimpleNamespace(tool_calls=[{"id": "1", "function": function}])
        return SimpleNamespace(choices=[SimpleNamespace(message=message)])

    bank.connect().register()
    openai = SimpleNamespace(chat=SimpleNamespace(completions=SimpleNamespace(create=create)))
    reader.names |= {"agent": agent, "messages": messages, "model": "any", "openai": openai}
    yield
    assert messages[-1] == {"role": "tool", "tool_call_id": "1", "content": "18"}


SCENES = {
    f"docs/{scene.__name__}.md": scene
    for scene in (a2a, ask, configuration, conversations, files, http, mcp, protocol, sdk, search)
}
