// One card for each model: which side is the bottleneck, and its live figures.

import { $, h, show } from "./dom.js";
import { action, bar, duration, empty, number, percent } from "./parts.js";

// The scale form has a field for each, so the page names them once.
export const ROLES = [...document.querySelectorAll("#scale input")].map((input) => input.name);
const SPAN_MS = { least: 30_000, most: 300_000 }; // of a chart
const GAP_MS = 10_000; // nobody was looking, so the line breaks

const mean = (values) => (values.length ? sum(values) / values.length : null);
const sum = (values) => (values.length ? values.reduce((a, b) => a + b) : null);
const bySide = (figure, sides, format) =>
  ROLES.filter((role) => sides[role].length)
    .map((role) => `${role} ${format(figure(sides[role]))}`)
    .join(" · ");
const queued = (loads) => sum(loads.map((load) => load.queued));
const kvUse = (loads) => mean(loads.map((load) => load.kv_use));
const latency = (title, key) => ({
  title,
  value: (now) => now[key]?.p50_ms,
  format: duration,
  note: (now) => now[key] && `median · p95 ${duration(now[key].p95_ms)}`,
});

const TILES = [
  latency("Time to first token", "ttft"),
  latency("Time per output token", "tpot"),
  {
    title: "Output tokens/s",
    value: (now) => now.output_tokens_per_second,
    format: number,
    note: (now) => `${number(now.input_tokens_per_second)} in · ${number(now.requests_per_second)} req/s`,
  },
  {
    title: "Queued requests",
    value: (now) => queued(Object.values(now.sides).flat()),
    format: number,
    note: (now) => bySide(queued, now.sides, number),
  },
  {
    title: "KV use, fullest side",
    value: (now) => Object.values(now.sides).map(kvUse).filter((use) => use != null).sort((a, b) => b - a)[0],
    format: percent,
    note: (now) => bySide(kvUse, now.sides, percent),
    top: 1,
  },
];

let histories = new Map();

export function record(status, traffic) {
  const at = Date.now();
  const workers = new Map(status.workers.map((worker) => [worker.id, worker]));
  histories = new Map(
    traffic.models.map((model) => {
      const mine = traffic.workers.filter((load) => workers.get(load.id)?.model === model.name);
      const sides = ROLES.map((role) => [role, mine.filter((load) => workers.get(load.id).role === role)]);
      const past = (histories.get(model.name) ?? []).filter((point) => at - point.at < SPAN_MS.most);
      return [model.name, [...past, { ...model, at, sides: Object.fromEntries(sides) }]];
    }),
  );
}

export function showModels(status) {
  const none = empty("No model is loaded. Load one with ", h("code", {}, "pdserve assign MODEL"), ".");
  const cards = status.models.map((model) => card(model.name, status.workers));
  show($("#models"), cards.length ? cards : h("section", {}, none));
}

function card(name, workers) {
  const history = histories.get(name) ?? [];
  const now = history.at(-1) ?? { verdict: "Measuring" };
  const shape = ROLES.map((role) => [role, workers.filter((w) => w.model === name && w.role === role).length])
    .filter(([, n]) => n)
    .map(([role, n]) => h("span", { class: `tag ${role}` }, `${n} ${role}`));
  const side = (role, share, word) =>
    share != null && [
      h("span", {}, role),
      bar(share, `${role} ${word}`, role),
      h("span", { class: "number" }, `${percent(share)} ${word}`),
    ];
  return h(
    "section",
    { class: "model", "data-id": name, "aria-label": name },
    h("div", { class: "head" }, h("div", { class: "row" }, h("h2", {}, name), shape), action("scale", name, "Scale")),
    h(
      "div",
      { class: "balance" },
      h(
        "div",
        {},
        h("p", { class: `verdict ${now.bottleneck ? "strained" : ""}` }, now.verdict),
        h("p", { class: "muted facts" }, now.facts),
      ),
      h(
        "div",
        { class: "sides", title: "KV that a decode holds for requests that still wait for their prefill is not counted" },
        side("prefill", now.prefill_busy, "busy"),
        side("decode", now.decode_use, "full"),
      ),
    ),
    h("div", { class: "tiles" }, TILES.map((each) => tile(each, history))),
  );
}

function tile({ title, value, format, note, top }, history) {
  const points = history.map((point) => ({ at: point.at, value: value(point) }));
  const last = points.at(-1)?.value;
  return h(
    "div",
    { class: "tile" },
    h("h3", {}, title),
    h("p", { class: "figure" }, last == null ? "–" : format(last)),
    h("p", { class: "muted" }, last == null ? "no data" : note(history.at(-1))),
    chart(points.filter((point) => point.value != null), top),
  );
}

// It starts at zero, so that a small wobble looks small.
function chart(points, top) {
  const end = Date.now();
  const span = Math.max(SPAN_MS.least, end - (points[0]?.at ?? end));
  const most = top ?? (1.15 * Math.max(0, ...points.map((point) => point.value)) || 1);
  const runs = [];
  points.forEach((point, i) => {
    if (!i || point.at - points[i - 1].at > GAP_MS) runs.push([]);
    runs.at(-1).push([100 - (100 * (end - point.at)) / span, 29 - (28 * point.value) / most]);
  });
  const line = (run) => `M${run.map((xy) => xy.map((n) => n.toFixed(1))).join("L")}`;
  const area = (run) => `${line(run)}V30H${run[0][0].toFixed(1)}Z`;
  return h(
    "svg",
    { viewBox: "0 0 100 30", preserveAspectRatio: "none", "aria-hidden": "true" },
    h("path", { class: "area", d: runs.map(area).join("") }),
    h("path", { class: "line", d: runs.map(line).join("") }),
  );
}
