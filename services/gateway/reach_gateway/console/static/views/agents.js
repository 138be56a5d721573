import { get, getAll, post } from "../api.js";
import { action, badge, card, duration, empty, h, link, live, muted, table } from "../dom.js";
import { callGraph } from "./graph.js";

const RECENT_TASKS = 300;
const SHOWN_AGENTS = 200;
const SHOWN_SKILLS = 5;

async function load() {
  const [listed, { tasks }] = await Promise.all([getAll("agents", "agents"), get("tasks", { page_size: RECENT_TASKS })]);
  return { listed, tasks };
}

function figures(byId, tasks) {
  const ended = tasks.filter((task) => task.ended_at_ms);
  const times = ended.map((task) => task.ended_at_ms - task.created_at_ms).sort((a, b) => a - b);
  const succeeded = ended.filter((task) => task.state === "succeeded").length;
  const skills = new Set([...byId.values()].flat().flatMap((agent) => agent.skills.map((skill) => skill.name)));
  const figure = (value, label) => h("div.card.figure", h("span", label), h("strong", String(value)));
  return h("div.figures",
    figure(byId.size, "Agents online"),
    figure(skills.size, "Skills on offer"),
    figure(ended.length ? `${Math.floor((100 * succeeded) / ended.length)}%` : "–", `Succeeded, of the last ${ended.length}`),
    figure(ended.length ? duration(times[times.length >> 1]) : "–", "Median duration"));
}

function row(processes, drain) {
  const [agent] = processes;
  const names = [...new Set(processes.flatMap((each) => each.skills.map((skill) => skill.name)))];
  const status = agent.drained ? "drained" : processes.every((each) => each.not_ready) ? "not_ready" : "online";
  return [
    [h("strong", agent.agent_id), " ", muted(agent.agent_name)],
    badge(status),
    h("div.chips", names.slice(0, SHOWN_SKILLS).map((name) => link("skills", name)),
      names.length > SHOWN_SKILLS && muted(`+${names.length - SHOWN_SKILLS}`)),
    [...new Set(processes.map((each) => each.version))].join(", "),
    agent.endpoint.split(":")[0] || "attached",
    String(processes.length),
    h("button.quiet", { onclick: drain(agent) }, agent.drained ? "Put back" : "Drain"),
  ];
}

export function agents(_, signal) {
  const page = h("div.stack"), outcome = h("div");
  const drain = (agent) => action(outcome, async () => {
    await post(`agents/${encodeURIComponent(agent.agent_id)}/drain`, { undo: agent.drained });
    await refresh();
  });
  const refresh = live(page, signal, load, ({ listed, tasks }) => {
    const byId = Map.groupBy(listed, (agent) => agent.agent_id);
    const rows = [...byId.values()].slice(0, SHOWN_AGENTS).map((processes) => row(processes, drain));
    return [
      figures(byId, tasks),
      card("Who calls whom", callGraph(tasks, new Set(byId.keys())) ?? empty("No calls yet", "Try a skill, and its call shows here.")),
      card(byId.size > SHOWN_AGENTS ? `The first ${SHOWN_AGENTS} agents` : "Online",
        table(["Agent", "Status", "Skills", "Version", "Reached by", "Processes", ""], rows,
          empty("No agent is online", "`reach init` writes one, and `reach run agent.py` serves it."))),
    ];
  }, 3000);
  return [outcome, page];
}
