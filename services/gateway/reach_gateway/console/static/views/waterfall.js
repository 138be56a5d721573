import { duration, h, link, muted, tone } from "../dom.js";

const LABELS = {
  task: (span) => link("tasks", span.task_id, span.skill),
  attempt: (span) => muted(`attempt ${span.attempt} · ${span.agent_id}`),
  wait: () => muted("waiting for a person"),
  route: () => muted("finding an agent"),
};

export function waterfall({ spans, read_at_us, truncated }) {
  const end = (span) => span.ended_at_us || read_at_us;
  const first = Math.min(...spans.map((span) => span.started_at_us));
  const whole = Math.max(1, Math.max(...spans.map(end)) - first);
  const share = (us) => `${(100 * us) / whole}%`;
  const rows = spans.map((span) => {
    const lasted = end(span) - span.started_at_us;
    const place = { left: share(span.started_at_us - first), width: share(lasted) };
    const colour = span.kind === "wait" ? "warn" : tone(span.outcome);
    return h("div.span",
      h("div.name", { style: { paddingLeft: `${span.depth * 14}px` } }, LABELS[span.kind]?.(span) ?? span.kind),
      h("div.track", h(`div.bar.${colour}`, { style: place, title: `${span.outcome} ${span.error_reason}` })),
      h("div.lasted", duration(lasted / 1000)));
  });
  return h("div.waterfall", rows, truncated && muted("The trace has more tasks than are shown."));
}
