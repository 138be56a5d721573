import { get, post, remove } from "../api.js";
import { action, badge, card, empty, fill, h, link, live, muted } from "../dom.js";
import { toYaml } from "./yaml.js";

const SHOWN_DOCUMENTS = 300;
const TEMPLATES = {
  route: 'route:\n  name: my_route\n  source: some-agent\n  target_skill: some_skill\n  # condition: context.mode == "read_only"\n',
  policy: "policy:\n  name: my_policy\n  source: some-agent\n  target_skill: some_skill\n  effect: allow # or deny, or require_approval\n",
  skill: "skill:\n  name: standard_name\n  description: What it does.\n  aliases: [other_name]\n",
};

function difference({ kind, name, before, after }) {
  const [old, wanted] = [toYaml(kind, before), toYaml(kind, after)];
  const verb = !before ? "new" : old.join("\n") === wanted.join("\n") ? "unchanged" : "changed";
  const rows = [];
  let next = 0;
  const removeUpTo = (end) => rows.push(...old.slice(next, end).map((line) => h("del", `- ${line}`)));
  for (const line of wanted) {
    const found = old.indexOf(line, next);
    if (found >= 0) {
      removeUpTo(found);
      next = found + 1;
    }
    rows.push(found < 0 ? h("ins", `+ ${line}`) : h("span", `  ${line}`));
  }
  removeUpTo(old.length);
  return h("div.stack", h("div", h("strong", `${kind}/${name} `), badge(verb)), verb !== "unchanged" && h("pre.diff", rows));
}

export function documents(chosen, signal) {
  const list = h("div.menu"), outcome = h("div.stack"), deleting = h("span.end");
  const editor = h("textarea.editor", { spellcheck: "false", "aria-label": "Document" });
  const filter = h("input", { type: "search", placeholder: "Filter", "aria-label": "Filter documents" });
  let loaded = !chosen;
  editor.value = chosen ? "" : TEMPLATES.route;

  const erase = ({ kind, name }) => action(outcome, async () => {
    if (!confirm(`Delete ${kind} ${name}?`)) return;
    await remove(`documents/${kind}/${encodeURIComponent(name)}`);
    location.hash = "#/documents";
  });
  const load = async () => ({ ...(await get("documents")), wanted: filter.value.toLowerCase() });
  const refresh = live(list, signal, load, ({ documents, wanted }) => {
    const id = ({ kind, name }) => `${kind}/${name}`;
    const current = documents.find((document) => id(document) === chosen);
    if (current && !loaded) {
      loaded = true;
      editor.value = `${toYaml(current.kind, current.body).join("\n")}\n`;
      fill(deleting, h("button.danger", { onclick: erase(current) }, "Delete"));
    }
    const shown = documents.filter((document) => id(document).toLowerCase().includes(wanted)).slice(0, SHOWN_DOCUMENTS);
    const item = (document) => link("documents", id(document), muted(document.kind), h(document === current ? "strong" : "span", document.name));
    return shown.length ? shown.map(item) : empty("No documents", "Without a route, calls are refused.");
  }, 5000);
  filter.addEventListener("input", refresh);

  const send = (dryRun) => action(outcome, async () => {
    const { changes } = await post(`documents?dry_run=${dryRun}`, editor.value);
    await refresh();
    const verdict = dryRun ? h("div.notice.live", "Valid. Nothing was stored.") : h("div.notice.good", "Applied.");
    return [verdict, changes.map(difference)];
  });
  const start = (kind) => h("button.quiet", { onclick: () => ((editor.value = TEMPLATES[kind]), fill(deleting), fill(outcome)) }, `New ${kind}`);
  return h("div.columns.narrow",
    card("", filter, list),
    card("", h("div.row", Object.keys(TEMPLATES).map(start)), editor,
      h("div.row", h("button", { onclick: send(true) }, "Dry run"), h("button.primary", { onclick: send(false) }, "Apply"), deleting),
      outcome));
}
