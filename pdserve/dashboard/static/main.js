// Signs in, then polls. A hidden tab asks for nothing, so it costs the deployment nothing.

import * as actions from "./actions.js";
import { refreshBatches, refreshEvents, refreshLog } from "./activity.js";
import { get, Refusal, signIn } from "./api.js";
import { $, offer } from "./dom.js";
import { showGone, showHealth, showSignedOut } from "./health.js";
import { showGpus, showPaths, showProcesses } from "./host.js";
import { record, showModels } from "./models.js";
import * as prompt from "./prompt.js";

let status, heardAt;
let cards = [];
let loads = [];
let signedOut = false;
let whySignedOut = "";

function draw() {
  showModels(status);
  showGpus(status, cards);
  showPaths(status);
  showProcesses(status, loads);
}

// Stale figures stay to be read, but greyed, and nothing can be pressed.
function markLive(live) {
  $("#board").hidden = !status;
  $("#board").classList.toggle("stale", !live);
  for (const button of $("#board").querySelectorAll("button")) button.disabled = !live;
}

async function refreshStatus() {
  try {
    [status, { gpus: cards }] = await Promise.all([get("/admin/status"), get("/ui/gpus")]);
  } catch (error) {
    signedOut = error instanceof Refusal && error.status === 401;
    if (signedOut) showSignedOut(whySignedOut);
    else showGone(heardAt);
    return markLive(false);
  }
  heardAt = Date.now();
  whySignedOut = "A session ends with the supervisor that gave it.";
  showHealth(status);
  offer($("#log-of"), [...status.workers, status.router].map((each) => each.id));
  offer($("#prompt").model, status.models.map((model) => model.name));
  draw();
  markLive(true);
}

async function refreshTraffic() {
  const traffic = await get("/admin/traffic");
  loads = traffic.workers;
  record(status, traffic);
  if (isLive()) draw();
}

const isLive = () => !$("#board").classList.contains("stale");

// Each has its own round, so that a hung worker, which slows the traffic's, delays no other.
async function every(ms, refresh, wanted) {
  if (!document.hidden && wanted()) await refresh().catch(console.warn);
  setTimeout(every, ms, ms, refresh, wanted);
}

async function enter() {
  await signIn().catch((error) => {
    whySignedOut = error.message;
  });
  await refreshStatus();
}

actions.listen(() => status);
prompt.listen();
window.onhashchange = enter;
await enter();
every(1000, refreshStatus, () => !signedOut);
for (const refresh of [refreshTraffic, refreshEvents, refreshLog, refreshBatches]) every(1500, refresh, isLive);
