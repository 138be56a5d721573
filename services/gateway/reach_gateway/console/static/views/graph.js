// Draws who calls whom: callers on the left, and each agent to the right of those that call it.

import { h, svg } from "../dom.js";

const NODE = { width: 168, height: 38, gapX: 132, gapY: 18 };
const MAX_EDGES = 40;
const MAX_COLUMN = 3;

function busiestEdges(tasks) {
  const edges = new Map();
  for (const task of tasks.filter((task) => task.agent_id && task.agent_id !== task.caller)) {
    const key = JSON.stringify([task.caller, task.agent_id]);
    if (!edges.has(key)) edges.set(key, { from: task.caller, to: task.agent_id, calls: 0, failed: 0, open: 0, skills: new Set() });
    const edge = edges.get(key);
    edge.calls += 1;
    edge.failed += task.state === "failed";
    edge.open += !task.ended_at_ms;
    edge.skills.add(task.skill);
  }
  return [...edges.values()].sort((a, b) => b.calls - a.calls).slice(0, MAX_EDGES);
}

function layOut(edges) {
  const column = new Map(edges.flatMap(({ from, to }) => [[from, 0], [to, 0]]));
  // A bounded number of passes, because agents may call each other in a circle.
  for (let pass = 0; pass < MAX_COLUMN; pass++) {
    for (const { from, to } of edges) {
      column.set(to, Math.min(MAX_COLUMN, Math.max(column.get(to), column.get(from) + 1)));
    }
  }
  const columns = [...Map.groupBy([...column.keys()].sort(), (name) => column.get(name))]
    .sort(([a], [b]) => a - b).map(([, names]) => names);
  const step = NODE.height + NODE.gapY;
  const height = Math.max(...columns.map((names) => names.length)) * step;
  const places = new Map(columns.flatMap((names, x) => names.map((name, y) =>
    [name, { x: x * (NODE.width + NODE.gapX), y: (height - names.length * step + NODE.gapY) / 2 + y * step }])));
  return { places, height, width: columns.length * (NODE.width + NODE.gapX) - NODE.gapX };
}

function drawEdge(edge, places, most) {
  const from = places.get(edge.from), to = places.get(edge.to);
  const [x1, y1, x2, y2] = [from.x + NODE.width, from.y + NODE.height / 2, to.x, to.y + NODE.height / 2];
  const bend = NODE.gapX / 2;
  const state = edge.open ? "open" : edge.failed * 2 > edge.calls ? "failing" : "";
  const summary = `${edge.from} → ${edge.to}: ${edge.calls} calls, ${edge.failed} failed\n${[...edge.skills].join(", ")}`;
  return svg("g", { class: `edge ${state}` },
    svg("title", {}, summary),
    svg("path", { d: `M${x1} ${y1}C${x1 + bend} ${y1} ${x2 - bend} ${y2} ${x2} ${y2}`, "stroke-width": 1.25 + (3 * edge.calls) / most }),
    svg("text", { x: (x1 + x2) / 2, y: (y1 + y2) / 2 + 4 }, String(edge.calls)));
}

function drawNode(name, { x, y }, online) {
  const letters = [...name];
  return svg("g", { class: `node ${online ? "online" : ""}`, transform: `translate(${x} ${y})` },
    svg("title", {}, name),
    svg("rect", { width: NODE.width, height: NODE.height, rx: 9 }),
    svg("circle", { cx: 16, cy: NODE.height / 2, r: 4 }),
    svg("text", { x: 28, y: NODE.height / 2 + 4.5 }, letters.length > 19 ? `${letters.slice(0, 18).join("")}…` : name));
}

export function callGraph(tasks, online) {
  const edges = busiestEdges(tasks);
  if (!edges.length) return undefined;
  const { places, width, height } = layOut(edges);
  const picture = { viewBox: `-4 0 ${width + 8} ${height}`, role: "img", "aria-label": "Who calls whom", style: { maxWidth: `${width + 8}px` } };
  return h("div.graph", svg("svg", picture,
    edges.map((edge) => drawEdge(edge, places, edges[0].calls)),
    [...places].map(([name, place]) => drawNode(name, place, online.has(name)))));
}
