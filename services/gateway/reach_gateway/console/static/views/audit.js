import { get, numeric } from "../api.js";
import { action, badge, card, code, duration, empty, facts, fill, h, json, moment, muted, table, taskLink } from "../dom.js";

const KINDS = ["call", "refusal", "attempt", "approval", "late_result", "file", "registration", "document", "token", "drain"];
const AGES_MS = { "Any time": "", "Last 15 minutes": 900_000, "Last hour": 3_600_000, "Last day": 86_400_000 };
// Verifying reads every record, so a longer trail is verified only on request.
const VERIFIED_UNASKED = 100_000;

function rows(record) {
  const value = (title, shown) => shown != null && h("div", muted(title), json(shown));
  const more = h("tr.more", { hidden: true }, h("td", { colspan: 7 }));
  const toggle = () => {
    more.hidden = !more.hidden;
    fill(more.firstChild, h("div.stack",
      facts({ Task: taskLink(record.task_id), Trace: code(record.trace_id), Rule: record.rule, Policy: record.policy, Origin: record.origin, Reason: record.reason, Detail: record.detail, Hash: code(record.hash.slice(0, 16)) }),
      h("div.columns", value("Input", record.input), value("Output", record.output))));
  };
  const cells = [
    h("button.quiet", { "aria-label": `Details of record ${record.sequence}` }, `#${record.sequence}`),
    moment(record.happened_at_ms),
    record.kind.replace("_", " "),
    [badge(record.outcome), " ", muted(record.error_reason)],
    [record.caller, record.agent_id && record.agent_id !== record.caller && [muted(" → "), record.agent_id]],
    record.skill || record.rule,
    numeric(record.duration_ms) > 0 && duration(record.duration_ms),
  ];
  return [h("tr.record", { onclick: toggle }, cells.map((cell) => h("td", cell))), more];
}

function verification() {
  const place = h("div");
  const again = (label) => h("button.end", { onclick: verify }, label);
  const verify = action(place, async () => {
    const verdict = await get("audit/verify").catch((error) => (error.status === 403 ? undefined : Promise.reject(error)));
    if (!verdict) return h("div.notice.plain", "You see your own records. Verifying the whole trail needs an auditor.");
    const text = verdict.intact
      ? `${verdict.records_checked} records checked; signed up to #${verdict.anchored_sequence} by key ${verdict.key_id}.`
      : `Record #${verdict.broken_sequence}: ${verdict.problem}`;
    return h(`div.notice.row.${verdict.intact ? "good" : "bad"}`, h("strong", verdict.intact ? "Intact" : "Broken"), text, again("Verify again"));
  });
  fill(place, h("div.notice.row.plain", "Not verified yet.", again("Verify")));
  get("audit", { page_size: 1 }).then(({ records }) => (records[0]?.sequence ?? 0) <= VERIFIED_UNASKED && verify(), () => {});
  return place;
}

export function audit(traceId) {
  const results = h("div.stack");
  let records = [];
  const search = (token = "") => action(results, async () => {
    const { age, ...asked } = Object.fromEntries(new FormData(filters));
    const page = await get("audit", { ...asked, since_at_ms: age && Date.now() - age, page_token: token });
    records = token ? [...records, ...page.records] : page.records;
    return [
      table(["", "Time", "Kind", "Outcome", "Who", "What", "Took"], records.flatMap(rows), empty("No records", "Nothing matches these filters.")),
      page.next_page_token && h("div.row", h("button", { onclick: search(page.next_page_token) }, "Older records")),
    ];
  });
  const text = (name, label, value) => h("input", { name, value, placeholder: label, "aria-label": label });
  const filters = h("form.row", { onsubmit: search() },
    h("select", { name: "kind", "aria-label": "Kind" }, h("option", { value: "" }, "Any kind"), KINDS.map((kind) => h("option", kind))),
    h("select", { name: "age", "aria-label": "Time" }, Object.entries(AGES_MS).map(([label, ms]) => h("option", { value: ms }, label))),
    text("agent_id", "Agent or caller"), text("skill", "Skill"), text("task_id", "Task id"), text("trace_id", "Trace id", traceId),
    h("button.primary", "Search"));
  search()();
  return h("div.stack", verification(), filters, card("", results));
}
