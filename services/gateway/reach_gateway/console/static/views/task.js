// One task, live: its progress, streamed text, questions, result and trace.

import { follow, get, numeric, post } from "../api.js";
import { action, badge, card, code, duration, facts, failure, fileList, fill, h, json, link, live, moment, muted, taskLink } from "../dom.js";
import { schemaForm } from "./form.js";
import { waterfall } from "./waterfall.js";

const SHOWN_EVENTS = 200;

function describe({ attempt, progress, state }) {
  if (attempt) return `attempt ${attempt.attempt} started on ${attempt.agent_id}`;
  if (progress) return `${Math.round(numeric(progress.fraction) * 100)}% ${progress.message}`;
  return state && [badge(state.state), " ", state.detail];
}

function questionForm(task, question) {
  const [controls, answer] = schemaForm(question.schema ?? { type: "string" }, "answer");
  const outcome = h("div");
  const reply = action(outcome, async () => {
    await post(`tasks/${task.task_id}/reply`, { question_id: question.question_id, answer: answer() });
  });
  return h("form.notice.warn.stack", { onsubmit: reply },
    h("div", h("strong", `${question.asked_by} asks: `), question.text), controls, h("div.row", h("button.primary", "Reply")), outcome);
}

function summary(task) {
  const outcome = h("div");
  const cancel = action(outcome, async () => void (await post(`tasks/${task.task_id}/cancel`)));
  return [
    h("h2", link("skills", task.skill), badge(task.state), task.outcome_unknown && badge("outcome_unknown"),
      !task.ended_at_ms && h("button.danger.end", { onclick: cancel }, "Cancel")),
    outcome,
    facts({
      Task: link("tasks", task.task_id, code(task.task_id)),
      Caller: task.caller,
      Agent: task.agent_id,
      Started: moment(task.created_at_ms),
      Took: task.ended_at_ms && duration(task.ended_at_ms - task.created_at_ms),
      "Asked for": task.requested_skill,
      Parent: taskLink(task.parent_task_id),
      Rollback: taskLink(task.rollback_task_id),
      "Files given": fileList(task.input_files),
      "Files made": fileList(task.files),
      Audit: link("audit", task.trace_id, "this trace"),
    }),
    task.approvals.length > 0 && h("div.notice.warn", "It waits for a person. ", h("a", { href: "#/approvals" }, "Open the approvals")),
    task.questions.map((question) => questionForm(task, question)),
    task.error && failure(task.error),
    task.state === "succeeded" && h("div.output", json(task.output)),
    task.partial && [muted("Results of the steps that finished"), json(task.partial)],
  ];
}

async function watch(taskId, signal, { bar, stream, log, refresh }) {
  for await (const events of follow(taskId, signal)) {
    for (const event of events) {
      if (event.attempt) stream.replaceChildren();
      if (event.chunk) stream.append(event.chunk);
      for (let count = event.retracted ?? 0; count > 0; count--) stream.lastChild?.remove();
      if (event.progress) bar.value = numeric(event.progress.fraction);
      if (event.state?.state === "succeeded") bar.value = 1;
      const line = describe(event);
      if (line) log.append(h("li", moment(event.happened_at_ms), h("span", line)));
      if (log.childElementCount > SHOWN_EVENTS) log.firstChild.remove();
    }
    if (events.some((event) => event.state || event.attempt)) await refresh();
  }
}

export function taskPanel(taskId, signal) {
  const head = h("div.stack"), trace = h("div"), log = h("ol.events");
  const bar = h("progress", { max: 1, value: 0, "aria-label": "Progress" }), stream = h("pre.stream");
  const id = encodeURIComponent(taskId), ended = new AbortController();
  const whileOpen = AbortSignal.any([signal, ended.signal]);
  // Progress is left out, so that it does not redraw a half-typed answer.
  const load = async () => ({ ...(await get(`tasks/${id}`)), progress: null, last_sequence: null });
  const refreshHead = live(head, whileOpen, load, summary, 10_000);
  const refreshTrace = live(trace, whileOpen, () => get(`traces/${id}`), waterfall, 1000);
  const refresh = () => Promise.all([refreshHead(), refreshTrace()]);
  watch(taskId, signal, { bar, stream, log, refresh })
    .catch((error) => fill(head, failure(error)))
    .finally(() => ended.abort());
  return h("div.stack", card("", head, bar, stream), card("Trace", trace), card("Events", log));
}
