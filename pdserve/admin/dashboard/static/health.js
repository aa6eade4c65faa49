// The first line of the page: is it healthy, and if not, what is wrong?

import { $, h, show } from "./dom.js";
import { clock, count, number, tone } from "./parts.js";

const HEADLINES = {
  ready: "Healthy",
  starting: "Starting",
  degraded: "Degraded",
  failed: "Failed",
  stopping: "Stopping",
  stopped: "Stopped",
};
const LISTED = 4;

function say(kind, headline, summary, lines = []) {
  // A hidden tab is not kept up to date, so its title claims nothing.
  document.title = document.hidden ? "pdserve" : `${headline} · pdserve`;
  $("#health").className = kind;
  show(
    $("#health"),
    h("h1", {}, headline),
    h("p", {}, summary),
    lines.length > 0 && h("ul", {}, lines.map((line) => h("li", {}, line))),
  );
}

export function showHealth(status) {
  const { workers, pairs, download } = status;
  const ready = workers.filter((worker) => worker.state === "ready").length;
  const proved = pairs.filter((pair) => pair.ok).length;
  const troubles = [
    ...[workers, status.router, status.gateway ?? []]
      .flat()
      .filter((each) => each.state !== "ready")
      .map((each) => `${each.id}: ${each.state}${each.detail && `, ${each.detail}`}`),
    ...pairs.filter((p) => p.ok === false).map((p) => `${p.prefill} → ${p.decode}: ${p.error}`),
  ];
  const lines = [
    status.error,
    ...status.changes.map((change) => `Under way: ${change}`),
    download && `Downloaded ${number(download.done / 1e6)} of ${number(download.total / 1e6)} MB`,
    ...troubles.slice(0, LISTED),
    troubles.length > LISTED && `and ${troubles.length - LISTED} more`,
  ].filter(Boolean);
  const summary = [
    workers.length ? `${ready} of ${count(workers.length, "worker")} ready` : "No model is loaded",
    pairs.length && `${proved} of ${count(pairs.length, "KV path")} proved`,
  ];
  say(tone(status.state), HEADLINES[status.state], summary.filter(Boolean).join(" · "), lines);
  show(
    $("#identity"),
    h("strong", {}, status.name),
    status.engine === "simulated" && h("span", { class: "tag" }, "simulated engine"),
    h("code", { title: "Where requests go" }, status.router_url),
  );
}

export function showGone(since) {
  const stale = since ? `What follows is as it was at ${clock(since)}. ` : "";
  say("bad", "The supervisor does not answer", [
    `It has stopped, it is suspended, or the tunnel is down. ${stale}On the host, see `,
    h("code", {}, "pdserve status"),
    ".",
  ]);
}

export function showBroken(error) {
  say("bad", "This page cannot show the status", `Reload it: pdserve may have been upgraded. ${error.message}`);
}

export function showSignedOut(why) {
  say("quiet", "Signed out", [why, " Run ", h("code", {}, "pdserve ui"), " on the host for a link."]);
}
