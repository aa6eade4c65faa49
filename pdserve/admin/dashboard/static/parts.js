// The small pieces that several panels use.

import { h } from "./dom.js";

const TONES = {
  good: ["ready", "completed"],
  bad: ["failed", "backoff", "expired"],
  quiet: ["stopped", "cancelled", "note"],
};

export const tone = (state) => Object.keys(TONES).find((key) => TONES[key].includes(state)) ?? "warn";
export const badge = (state) => h("span", { class: `state ${tone(state)}` }, state.replace("_", " "));
export const empty = (...words) => h("p", { class: "muted" }, words);
export const percent = (share) => `${Math.round(share * 100)}%`;
export const clock = (time) => new Date(time).toLocaleTimeString([], { hourCycle: "h23" });
export const count = (n, noun) => `${n} ${noun}${n === 1 ? "" : "s"}`;
export const shortId = (worker) => worker.id.split("/").at(-1);

export function number(value) {
  return value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });
}

export const duration = (ms) => (ms < 1000 ? `${number(ms)} ms` : `${number(ms / 1000)} s`);

export function bar(share, label, kind = "") {
  return h("progress", { value: share, max: 1, class: kind, "aria-label": label });
}

export function action(verb, id, words) {
  const attributes = { type: "button", "data-action": verb, "data-id": id, "aria-label": `${words} ${id}` };
  return h("button", attributes, words);
}

// A heading that starts with # is of a column of numbers.
export function table(headings, rows) {
  const align = (index) => (headings[index].startsWith("#") ? "number" : null);
  const heads = headings.map((words, i) => h("th", { scope: "col", class: align(i) }, words.replace("#", "")));
  const body = rows.map((cells) => h("tr", {}, cells.map((cell, i) => h("td", { class: align(i) }, cell))));
  return h("table", { class: "list" }, h("thead", {}, h("tr", {}, heads)), h("tbody", {}, body));
}
