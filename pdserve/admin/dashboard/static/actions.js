// What the buttons do. Nothing changes before it has been confirmed.

import { refreshLog } from "./activity.js";
import { post } from "./api.js";
import { $, h, show } from "./dom.js";
import { ROLES } from "./models.js";
import { empty } from "./parts.js";

function tell(words, kind = "") {
  Object.assign($("#notice"), { hidden: false, className: kind });
  show($("#notice p"), words);
}

async function attempt(doing, done, work) {
  tell(doing);
  await work.then(
    () => tell(done),
    (error) => tell(error.message, "bad"),
  );
}

function confirmed(question, consequence, yes) {
  const dialog = $("#confirm");
  show($("#confirm h2"), question);
  show($("#confirm p"), consequence);
  show($("#confirm .primary"), yes);
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => resolve(dialog.returnValue === "yes");
  });
}

const ACTIONS = {
  async restart(id) {
    const consequence =
      id === "router"
        ? "Requests in flight finish first. New ones are refused until it is back."
        : "Its requests finish first. It takes new ones once it has been proved again.";
    if (await confirmed(`Restart ${id}?`, consequence, "Restart")) {
      await attempt(`Restarting ${id}…`, `${id} is back.`, post("/admin/restart", { workers: [id] }));
    }
  },

  async cancel(id) {
    if (await confirmed(`Cancel ${id}?`, "The rows that are done are kept.", "Cancel the job")) {
      await attempt("Cancelling…", `Asked ${id} to stop.`, post(`/v1/batches/${encodeURIComponent(id)}/cancel`, {}));
    }
  },

  async log(id) {
    $("#log-of").value = id;
    $("#log").focus();
    await refreshLog({ jump: true });
  },

  scale(name, status) {
    const [dialog, form] = [$("#scale"), $("#scale form")];
    const asked = () => ({
      model_name: name,
      ...Object.fromEntries(ROLES.map((role) => [role, form[role].valueAsNumber])),
    });
    let latest = 0;
    form.oninput = async () => {
      const mine = ++latest;
      const said = form.checkValidity()
        ? await post("/admin/scale?dry_run=true", asked()).then(steps, (error) => h("p", { class: "bad" }, error.message))
        : empty("Give a whole number for each role.");
      if (mine === latest) show($("#steps"), said);
    };
    form.onsubmit = (event) => {
      event.preventDefault();
      dialog.close();
      attempt(`Scaling ${name}…`, `${name} has its new shape.`, post("/admin/scale?wait=true", asked()));
    };
    for (const role of ROLES) {
      form[role].value = status.workers.filter((w) => w.model === name && w.role === role).length;
    }
    show($("#scale h2"), `Scale ${name}`);
    show($("#steps"), empty("Change a count to see the steps."));
    dialog.showModal();
  },
};

function steps(change) {
  return [
    change.steps.length ? h("ol", {}, change.steps.map((step) => h("li", {}, step))) : empty("No difference."),
    change.warnings.map((warning) => h("p", { class: "warn" }, warning)),
  ];
}

export function listen(latestStatus) {
  $("#board").onclick = ({ target }) => {
    const { action, id } = target.closest("[data-action]")?.dataset ?? {};
    if (action) ACTIONS[action](id, latestStatus());
  };
  $("#confirm").onclick = ({ target }) => {
    if (target.matches("button")) $("#confirm").close(target.value);
  };
  $("#scale form").back.onclick = () => $("#scale").close();
  $("#notice button").onclick = () => {
    $("#notice").hidden = true;
  };
  $("#log-of").onchange = () => refreshLog({ jump: true });
}
