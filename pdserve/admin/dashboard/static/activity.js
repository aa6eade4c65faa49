// What has happened: events, a log, and batch jobs.

import { get, Refusal } from "./api.js";
import { $, h, show } from "./dom.js";
import { action, badge, bar, clock, empty, number, table } from "./parts.js";

export async function refreshEvents() {
  const { events } = await get("/admin/events?limit=100");
  const item = (event) =>
    h(
      "li",
      {},
      h("time", { class: "muted", title: new Date(event.time).toLocaleString() }, clock(event.time)),
      h("div", {}, h("strong", {}, event.subject), " ", badge(event.state), event.cause && empty(event.cause)),
    );
  show($("#events"), h("ol", {}, events.reverse().map(item)));
}

// It follows the end, and holds still while the reader has scrolled up.
export async function refreshLog({ jump = false } = {}) {
  const [pane, id] = [$("#log"), $("#log-of").value];
  if (!id || (!jump && pane.scrollHeight - pane.scrollTop - pane.clientHeight > 8)) return;
  const { lines } = await get(`/admin/logs/${encodeURIComponent(id)}?limit=200`).catch((error) => {
    if (error instanceof Refusal && error.status === 422) return { lines: ["It has no log yet."] };
    throw error;
  });
  if (id !== $("#log-of").value) return;
  show(pane, lines.join("\n"));
  pane.scrollTop = pane.scrollHeight;
}

export async function refreshBatches() {
  const { data } = await get("/v1/batches?limit=8");
  const row = (job) => {
    const { total, completed, failed } = job.request_counts;
    return [
      [h("code", { title: job.id }, `…${job.id.slice(-8)}`), empty(clock(job.created_at * 1000))],
      [badge(job.status), h("p", { class: "muted prose" }, job.errors?.data?.[0]?.message)],
      [
        bar(total ? (completed + failed) / total : 0, `Progress of ${job.id}`),
        empty(`${number(completed)} of ${number(total)}`, failed > 0 && `, ${number(failed)} failed`),
      ],
      ["validating", "in_progress"].includes(job.status) && action("cancel", job.id, "Cancel"),
    ];
  };
  const none = empty("None yet. Jobs sent to ", h("code", {}, "/v1/batches"), " on this port appear here.");
  show($("#batches"), data.length ? table(["Job", "Status", "Rows", "#Actions"], data.map(row)) : none);
}
