// Builds elements. A string is always text, never markup.

import { download, numeric, parseJson } from "./api.js";

const SVG = "http://www.w3.org/2000/svg";
const SHOWN_JSON_CHARS = 100_000;
const TONES = {
  good: ["succeeded", "online", "ready", "allow", "allowed", "approved", "registered", "applied", "intact", "new"],
  bad: ["failed", "refused", "deny", "rejected", "expired", "lost", "timed_out", "broken"],
  warn: ["waiting_approval", "waiting_input", "require_approval", "requested", "write", "drained", "not_ready", "changed", "outcome_unknown"],
  live: ["running", "pending", "read_only"],
};

function build(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(element.style, value);
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, children);
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

// h("div.card", {title: "…"}, child, …). The attributes may be left out.
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  const element = document.createElement(tag);
  element.classList.add(...classes);
  return build(element, attributes, rest);
}

export const svg = (tag, attributes, ...children) =>
  build(document.createElementNS(SVG, tag), attributes, children);

export const tone = (word) => Object.keys(TONES).find((name) => TONES[name].includes(word)) ?? "plain";
export const badge = (word) => word && h(`span.badge.${tone(word)}`, word.replaceAll("_", " "));
export const code = (text) => text && h("code", text);
export const muted = (...children) => h("span.muted", children);
export const link = (view, id, ...children) =>
  h("a", { href: `#/${view}/${encodeURIComponent(id)}` }, children.length ? children : id);
export const taskLink = (id) => id && link("tasks", id, code(id.slice(-8)));
export const empty = (title, hint) => h("div.empty", h("strong", title), h("span", hint));
export const card = (title, ...children) => h("section.card", title && h("h2", title), children);
export const field = (label, input, hint) => h("label.field", h("span", label), input, hint && h("small", hint));
export const failure = (error) =>
  h("div.notice.bad", { role: "alert" }, h("strong", error.reason ?? error.name), " ", error.message);

// Spells out the characters that would reorder the text around them, or hide in it.
const visible = (text) =>
  text.replace(/[\p{Bidi_Control}\u200b\u2060\ufeff\u{e0000}-\u{e007f}]/gu, (found) =>
    found.split("").map((unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`).join(""));

export function json(value) {
  const text = visible(JSON.stringify(value, null, 2) ?? "null");
  const rest = text.length - SHOWN_JSON_CHARS;
  const more = rest > 0 && h("button", { type: "button", onclick: () => fill(shown, text) }, `Show ${rest} more characters`);
  const shown = h("pre", text.slice(0, SHOWN_JSON_CHARS), more);
  return shown;
}

export function fileList(files) {
  const outcome = h("div");
  const save = (file) => action(outcome, async () => {
    const href = URL.createObjectURL(await download(file));
    h("a", { href, download: file.name }).click();
    URL.revokeObjectURL(href);
  });
  const item = (file) => h("button", { onclick: save(file) }, `${visible(file.name)} (${file.size} bytes)`);
  return files.length > 0 && h("div", h("div.chips", files.map(item)), outcome);
}

export function readJson(text, what) {
  try {
    return text.trim() ? parseJson(text) : undefined;
  } catch (error) {
    throw Object.assign(new Error(`${what} is not valid JSON: ${error.message}`), { reason: "INVALID_ARGUMENT" });
  }
}

export const facts = (pairs) =>
  h("dl.facts", Object.entries(pairs).filter(([, value]) => value).map(([name, value]) => h("div", h("dt", name), h("dd", value))));

export function table(headings, rows, whenEmpty) {
  if (!rows.length) return whenEmpty;
  const cells = (row) => (row instanceof Node ? row : h("tr", row.map((cell) => h("td", cell))));
  const head = h("thead", h("tr", headings.map((heading) => h("th", heading))));
  return h("div.scroll", h("table", head, h("tbody", rows.map(cells))));
}

export function duration(value) {
  const ms = numeric(value);
  if (ms < 1000) return `${ms < 10 ? ms.toFixed(1) : Math.round(ms)} ms`;
  if (ms < 120_000) return `${(ms / 1000).toFixed(1)} s`;
  return ms < 7_200_000 ? `${Math.round(ms / 60_000)} min` : `${Math.round(ms / 3_600_000)} h`;
}

export function moment(ms) {
  const date = new Date(ms);
  const today = date.toDateString() === new Date().toDateString();
  return h("time", { title: date.toISOString() }, today ? date.toLocaleTimeString() : date.toLocaleString());
}

// An event handler that shows its own failure in `place`, and cannot be started twice.
export function action(place, work) {
  let busy = false;
  return async (event) => {
    event?.preventDefault();
    if (busy) return;
    busy = true;
    try {
      fill(place, await work(event));
    } catch (error) {
      fill(place, failure(error));
    } finally {
      busy = false;
    }
  };
}

// Redraws `place` from `load()` until `signal` ends, but only when the data has changed, so that
// text stays selected and focus stays put. Returns a function that loads again now.
export function live(place, signal, load, draw, everyMs = 2000) {
  let shown, turn = 0;
  async function refresh() {
    const mine = ++turn;
    try {
      const data = await load();
      const key = JSON.stringify(data);
      if (mine === turn && key !== shown) fill(place, draw(data));
      if (mine === turn) shown = key;
    } catch (error) {
      shown = undefined;
      fill(place, failure(error));
    }
  }
  (async () => {
    while (!signal.aborted) {
      if (!document.hidden || shown === undefined) await refresh();
      await new Promise((resolve) => setTimeout(resolve, everyMs));
    }
  })();
  return refresh;
}
