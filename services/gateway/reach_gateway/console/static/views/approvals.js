import { get, post } from "../api.js";
import { action, card, code, empty, facts, fileList, h, json, link, live, moment, taskLink } from "../dom.js";

function request(approval, refresh) {
  const outcome = h("div"), reason = h("input.grow", { placeholder: "Your reason, for the record", "aria-label": "Reason" });
  // The hash binds the decision to the payload that is shown.
  const decide = (verdict) => action(outcome, async () => {
    await post(`tasks/${approval.task_id}/${verdict}`, { reason: reason.value, payload_sha256: approval.payload_sha256 });
    await refresh();
  });
  return card([approval.caller, " wants to run ", link("skills", approval.skill)],
    facts({
      Why: approval.reason,
      "On behalf of": approval.origin !== approval.caller && approval.origin,
      "Asked by": approval.policy ? ["policy ", code(approval.policy)] : "the skill itself",
      Expires: moment(approval.expires_at_ms),
      Task: taskLink(approval.task_id),
      Files: fileList(approval.files),
    }),
    json(approval.payload),
    h("div.row", reason, h("button.danger", { onclick: decide("reject") }, "Reject"), h("button.primary", { onclick: decide("approve") }, "Approve")),
    outcome);
}

export function approvals(_, signal) {
  const page = h("div.stack");
  let cards = new Map();
  // A card is kept while its approval is open, so that a new arrival does not wipe a typed reason.
  const refresh = live(page, signal, () => get("approvals"), ({ approvals }) => {
    cards = new Map(approvals.map((approval) => {
      const key = `${approval.task_id} ${approval.policy} ${approval.payload_sha256}`;
      return [key, cards.get(key) ?? request(approval, refresh)];
    }));
    return cards.size ? [...cards.values()] : card("", empty("Nothing is waiting", "Calls that need your decision show here."));
  });
  return page;
}
