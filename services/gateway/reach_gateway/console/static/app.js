// The frame around the views: signing in, the menu, and which view the address names.

import { get, session } from "./api.js";
import { failure, field, fill, h, live, muted, svg } from "./dom.js";
import { agents } from "./views/agents.js";
import { approvals } from "./views/approvals.js";
import { audit } from "./views/audit.js";
import { documents } from "./views/documents.js";
import { preview } from "./views/preview.js";
import { skills } from "./views/skills.js";
import { tasks } from "./views/tasks.js";

// Each view's title, what it is for, its icon's outline and the function that draws it.
const VIEWS = {
  agents: ["Agents", "Who is online, and who calls whom.", "M5 6h4v4H5zM15 14h4v4h-4zM15 4h4v4h-4zM9 8l6-2M9 9l6 6", agents],
  skills: ["Skills", "Find a skill by what it does, and try it.", "M13 3 5 14h6l-1 7 8-11h-6z", skills],
  tasks: ["Tasks", "Every call, as it happens.", "M3 12h4l3-7 4 14 3-7h4", tasks],
  approvals: ["Approvals", "Calls that wait for a person.", "M12 3a9 9 0 1 0 0 18 9 9 0 0 0 0-18M8 12l3 3 5-6", approvals],
  preview: ["Preview", "See what a call would do, without making it.", "M2 12s4-7 10-7 10 7 10 7-4 7-10 7S2 12 2 12M12 9a3 3 0 1 0 0 6 3 3 0 0 0 0-6", preview],
  documents: ["Rules", "Routes, policies, chains and the skill dictionary.", "M6 3h9l4 4v14H6zM9 12h7M9 16h7", documents],
  audit: ["Audit", "The tamper-evident record.", "M12 3 5 6v6c0 4 3 7 7 9 4-2 7-5 7-9V6zM9 12l2 2 4-4", audit],
};

const brand = () => h("div.brand", h("img", { src: "console/logo.svg", alt: "" }), "Agent-Reach");
let frame, viewLife = new AbortController();

function showSignIn() {
  frame?.life.abort();
  viewLife.abort();
  frame = undefined;
  const because = sessionStorage.getItem("signed-out-because");
  sessionStorage.removeItem("signed-out-because");
  const token = h("input", { type: "password", required: true, autocomplete: "off", autofocus: true, pattern: "\\s*[!-~]+\\s*" });
  const submit = (event) => {
    event.preventDefault();
    session.signIn(token.value.trim());
    route();
  };
  const hint = "Open the link that `reach dev` printed, or paste a token from `reach token`.";
  fill(document.body, h("form.card.sign-in", { onsubmit: submit },
    brand(),
    because && failure({ reason: "Signed out:", message: because }),
    field("Token", token, hint),
    h("button.primary", "Sign in")));
}

function buildFrame() {
  const life = new AbortController();
  const waiting = h("span"), viewer = h("div.viewer"), main = h("main");
  const links = Object.entries(VIEWS).map(([name, [title, , outline]]) =>
    h("a", { href: `#/${name}`, "data-view": name },
      svg("svg", { viewBox: "0 0 24 24", "aria-hidden": "true" }, svg("path", { d: outline })),
      title,
      name === "approvals" && waiting));
  const count = () => get("approvals").then(({ approvals }) => approvals.length, () => 0);
  live(waiting, life.signal, count, (open) => open > 0 && h("span.count", open), 4000);
  get("mesh").then(({ caller }) => fill(viewer,
    h("div", h("strong", caller.subject), muted(caller.roles.join(", ") || caller.kind)),
    h("button.quiet", { onclick: session.signOut }, "Sign out")), () => {});
  fill(document.body, h("aside", brand(), h("nav", links), viewer), main);
  return { life, links, main };
}

function route() {
  if (location.hash.startsWith("#token=")) {
    session.signIn(location.hash.slice("#token=".length));
    history.replaceState(null, "", "#/agents");
    frame?.life.abort();
    frame = undefined;
  }
  if (!session.token) return showSignIn();
  frame ??= buildFrame();
  const [, asked, id = ""] = location.hash.split("/");
  const name = Object.hasOwn(VIEWS, asked) ? asked : "agents";
  const [title, purpose, , draw] = VIEWS[name];
  viewLife.abort();
  viewLife = new AbortController();
  document.title = `${title} · Agent-Reach`;
  for (const link of frame.links) link.setAttribute("aria-current", link.dataset.view === name && "page");
  const wanted = new URLSearchParams(`id=${id}`).get("id");
  fill(frame.main, h("header", h("h1", title), h("p", purpose)), draw(wanted, viewLife.signal));
}

addEventListener("hashchange", route);
addEventListener("signedout", () => frame && showSignIn());
route();
