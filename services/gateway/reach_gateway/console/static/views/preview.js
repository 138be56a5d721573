import { post } from "../api.js";
import { action, badge, card, code, empty, facts, field, h, link, muted, readJson, table } from "../dom.js";

function verdict(answer) {
  const colour = !answer.allowed ? "bad" : answer.needs_approval ? "warn" : "good";
  const title = { bad: answer.reason, warn: "Waits for a person", good: "Allowed" }[colour];
  const rules = answer.rules.map((rule) => [
    [muted(`${rule.kind} `), link("documents", `${rule.kind}/${rule.name}`, rule.name)],
    badge(rule.effect),
    rule.applied ? h("strong", "applies") : muted("no"),
    rule.why,
  ]);
  const agents = [...answer.candidates, ...answer.left_out].map((agent) =>
    [h("strong", agent.agent_id), agent.version, agent.left_out_because || badge("ready")]);
  return h("div.stack",
    card("", h(`div.notice.${colour}`, h("strong", title), " ", answer.explanation),
      facts({ Skill: code(answer.skill), "Name match": answer.match, "Decided by": answer.rule })),
    rules.length > 0 && card("Rules considered", table(["Rule", "Effect", "", "Why"], rules)),
    agents.length > 0 && card("Candidates", table(["Agent", "Version", ""], agents)));
}

export function preview() {
  const outcome = h("div", card("", empty("Ask about a call", "The same code decides as for a real one, and nothing runs.")));
  const ask = action(outcome, async (event) => {
    const asked = Object.fromEntries(new FormData(event.target));
    const values = { context: readJson(asked.context, "The context"), payload: readJson(asked.payload, "The payload") };
    return verdict(await post("route/preview", { ...asked, ...values }));
  });
  const form = h("form.stack", { onsubmit: ask },
    field("Skill", h("input", { name: "skill", required: true, autofocus: true })),
    field("Caller", h("input", { name: "source", placeholder: "yourself" })),
    field("Version range", h("input", { name: "version", placeholder: "any" })),
    field("Context", h("textarea", { name: "context", placeholder: '{"mode": "read_only"}' })),
    field("Payload", h("textarea", { name: "payload", placeholder: "not checked when empty" })),
    h("div.row", h("button.primary", "Preview")));
  return h("div.columns.narrow", card("", form), outcome);
}
