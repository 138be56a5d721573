import { get, numeric } from "../api.js";
import { badge, card, duration, empty, h, link, live, moment, muted, table, taskLink } from "../dom.js";
import { taskPanel } from "./task.js";

const STATES = ["running", "pending", "waiting_approval", "waiting_input", "succeeded", "failed", "cancelled"];

function outcome(task) {
  if (task.ended_at_ms) return [duration(task.ended_at_ms - task.created_at_ms), " ", muted(task.error?.reason)];
  return task.progress && [h("progress", { max: 1, value: numeric(task.progress.fraction) }), muted(task.progress.message)];
}

const row = (task) => [
  taskLink(task.task_id),
  link("tasks", task.task_id, h("strong", task.skill)),
  badge(task.state),
  [task.caller, task.agent_id && muted(" → "), task.agent_id],
  moment(task.created_at_ms),
  outcome(task),
];

export function tasks(taskId, signal) {
  if (taskId) return taskPanel(taskId, signal);
  const list = h("div");
  const filters = h("form.row", { onsubmit: (event) => event.preventDefault() },
    h("select", { name: "state", "aria-label": "State" }, h("option", { value: "" }, "Any state"),
      STATES.map((state) => h("option", { value: state }, state.replace("_", " ")))),
    h("input", { name: "skill", placeholder: "Skill", "aria-label": "Skill" }),
    h("input", { name: "caller", placeholder: "Caller", "aria-label": "Caller" }));
  const load = () => get("tasks", Object.fromEntries(new FormData(filters)));
  const headings = ["Task", "Skill", "State", "Caller and agent", "Started", ""];
  const draw = ({ tasks }) => table(headings, tasks.map(row), empty("No tasks", "Calls show here as they are made."));
  filters.addEventListener("change", live(list, signal, load, draw, 1000));
  return h("div.stack", filters, card("", list));
}
