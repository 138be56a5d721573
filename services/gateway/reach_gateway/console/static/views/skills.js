import { get, post, submitter } from "../api.js";
import { action, badge, card, empty, facts, failure, fill, h, json, link, live, muted } from "../dom.js";
import { schemaForm } from "./form.js";
import { taskPanel } from "./task.js";

const TYPING_PAUSE_MS = 200;
const SHOWN_SKILLS = 120;

async function find(query) {
  if (query) return post("skills/search", { query, top_k: 12 });
  const { skills, next_page_token } = await get("skills");
  const more = next_page_token || skills.length > SHOWN_SKILLS;
  return {
    skills: skills.slice(0, SHOWN_SKILLS).map((skill) => ({ ...skill, online: skill.agent_ids.length > 0 })),
    notice: more ? `These are the first ${SHOWN_SKILLS}. Search to find the others.` : "",
  };
}

const tile = (skill) =>
  link("skills", skill.name, h("div.card.tile",
    h("strong", skill.name),
    h("p", skill.description || skill.usage_hint || muted("No description.")),
    h("div.chips", badge(skill.scope), badge(skill.online ? "online" : "offline"), skill.tags.slice(0, 3).map((tag) => muted(`#${tag}`)))));

function catalogue(signal) {
  const results = h("div.stack");
  const query = h("input.search", { type: "search", placeholder: "What do you need done?", "aria-label": "Search skills", autofocus: true });
  const refresh = live(results, signal, () => find(query.value.trim()), ({ skills, notice }) => [
    skills.length ? h("div.tiles", skills.map(tile)) : card("", empty("No skill found", "You see only the skills that you may use.")),
    notice && muted(notice),
  ], 5000);
  let pause;
  query.addEventListener("input", () => {
    clearTimeout(pause);
    pause = setTimeout(refresh, TYPING_PAUSE_MS);
  });
  return h("div.stack", query, results);
}

function detail(skill, signal) {
  const [controls, payload] = schemaForm(skill.input_schema, "payload");
  const outcome = h("div"), submit = submitter();
  let shown;
  const run = action(outcome, async () => {
    const task = await submit({ skill: skill.name, payload: payload(), wait_ms: 0, reason: "tried in the console" });
    shown?.abort();
    shown = new AbortController();
    return taskPanel(task.task_id, AbortSignal.any([signal, shown.signal]));
  });
  const schema = (title, value) => value && h("details", h("summary", title), json(value));
  return [
    h("div.columns",
      card([skill.name, badge(skill.scope)],
        h("p", skill.description),
        facts({
          "Use it when": skill.usage_hint,
          "Not when": skill.avoid_when,
          Versions: skill.versions.join(", "),
          "Offered by": skill.agent_ids.join(", ") || "nobody now",
          "Depends on": skill.depends_on.join(", "),
          Confirmation: skill.require_permission && "a person confirms each call",
        }),
        schema("Input schema", skill.input_schema),
        schema("Output schema", skill.output_schema)),
      card("Try it", h("form.stack", { onsubmit: run }, controls,
        h("div.row", h("button.primary", "Run"), skill.scope === "write" && muted("This skill writes, and the call is real."))))),
    outcome,
  ];
}

export function skills(name, signal) {
  if (!name) return catalogue(signal);
  const page = h("div.stack");
  get(`skills/${encodeURIComponent(name)}`).then((skill) => fill(page, detail(skill, signal)), (error) => fill(page, failure(error)));
  return page;
}
