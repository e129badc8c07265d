// Asks for the status each second, and shows one of the three views.

import { refreshCharts } from "./charts.js";
import { showErrors } from "./errors.js";
import { showOverview } from "./overview.js";
import { byId, el, fill, get, sentence, sum, whole, withCode } from "./page.js";
import { refreshSamples } from "./samples.js";

const VIEWS = ["overview", "samples", "errors"];
let run = null;

const view = () => VIEWS.find((name) => location.hash.startsWith(`#${name}`)) ?? "overview";

function showPhase(phase) {
  Object.assign(byId("phase"), { hidden: false, className: `pill ${phase}`, textContent: phase });
}

function showHeader({ status, dir }) {
  const name = status?.label ?? dir.split("/").pop();
  const problems = status ? sum(Object.values(status.problem_counts)) : 0;
  fill(byId("name"), name);
  fill(byId("about"), status ? `${status.algorithm.toUpperCase()} on ${status.model}` : dir);
  byId("about").title = dir;
  fill(byId("error-count"), problems > 0 && whole(problems));
  showPhase(status?.phase ?? "starting");
  const trouble = status && (status.warnings.length || status.error);
  document.title = `${trouble ? "⚠ " : ""}${name}${status ? `, step ${status.step}` : ""} · Rollstream`;
}

function showNotices(status) {
  const failure = status?.phase === "failed" && el("div.notice.bad",
    el("strong", "The run failed."), " Once the cause is mended, the same command resumes it.",
    el("pre", status.error));
  // Samples need the room, and the header still shows the phase.
  fill(byId("notices"), view() === "overview" && [failure, status?.warnings.map((warning) =>
    el(`div.notice.${warning.name === "no_learner" ? "bad" : "warning"}`,
      el("strong", sentence(warning.text)), el("p", withCode(warning.advice))))]);
}

async function show() {
  for (const name of VIEWS) {
    byId(`view-${name}`).hidden = name !== view();
    document.querySelector(`nav [href="#${name}"]`).ariaCurrent = name === view() ? "page" : null;
  }
  if (!run) return;
  showHeader(run);
  showNotices(run.status);
  // Changes whenever the files may have: the last evaluation amends a step, and a resume cuts steps off.
  const stamp = JSON.stringify([run.status?.phase, run.status?.metrics]);
  if (view() === "overview") {
    showOverview(run);
    await refreshCharts(stamp);
  } else if (view() === "samples") {
    await refreshSamples(run.status);
  } else {
    showErrors(run.status);
  }
}

async function poll() {
  try {
    if (!document.hidden || !run) {
      run = await get("status");
      byId("offline").hidden = true;
      await show();
    }
  } catch (error) {
    byId("offline").hidden = false;
    showPhase("offline");
    fill(byId("offline"), el("strong", "No answer from the dashboard, so this is what it last said."),
      el("p", "It ends with ", el("code", "rollstream run"), ". To look again, run ",
        el("code", `rollstream dashboard ${run?.dir ?? ""}`), ` (${error.message})`));
  }
  setTimeout(poll, 1000);
}

addEventListener("hashchange", show);
poll();
