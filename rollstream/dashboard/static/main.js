// Follows the run's status, and shows the view that the address names.

import { link, path } from "./address.js";
import { refreshCharts } from "./charts.js";
import { showErrors } from "./errors.js";
import { showOverview } from "./overview.js";
import { NoAnswer, byId, el, fill, get, sentence, sum, whole, withCode } from "./page.js";
import { refreshSamples } from "./samples.js";

const VIEWS = ["overview", "samples", "errors"];
const ENDED = ["finished", "stopped", "failed"];
let run, heardAt, offline;
let loading = 0;

const view = () => VIEWS.find((name) => path().startsWith(name)) ?? "overview";
const ended = () => ENDED.includes(run?.status?.phase);

/** An end is final. Of a run that was going, nothing is known once the dashboard has gone. */
function known() {
  const status = offline && run.status && !ended() ? { ...run.status, phase: "offline" } : run.status;
  return { ...run, status, now: run.now + (Date.now() - heardAt) / 1000 };
}

function showHeader({ status, dir }) {
  const name = status?.label ?? dir.split("/").pop();
  const phase = status?.phase ?? (offline ? "offline" : "starting");
  const problems = status ? sum(Object.values(status.problem_counts)) : 0;
  fill(byId("name"), name);
  fill(byId("about"), status ? `${status.algorithm.toUpperCase()} on ${status.model}` : dir);
  byId("about").title = dir;
  fill(byId("error-count"), problems > 0 && whole(problems));
  Object.assign(byId("phase"), { hidden: false, className: `pill ${phase}`, textContent: phase });
  const trouble = status && (status.warnings.length || status.error);
  const state = [name, phase !== "running" && phase, status && `step ${status.step}`].filter(Boolean).join(", ");
  document.title = `${trouble ? "⚠ " : ""}${state} · Rollstream`;
}

function showOffline() {
  byId("offline").hidden = !offline;
  fill(byId("offline"),
    el("strong", ended() ? "The run has ended, and this dashboard no longer answers."
      : "No answer from the dashboard, so this is what it last said."),
    el("p", "To look again, run ", el("code", run?.command ?? "rollstream dashboard")));
}

function showNotices(status) {
  const failure = status?.phase === "failed" && el("div.notice.bad",
    el("strong", "The run failed."), " Once the cause is mended, the same command resumes it.",
    el("pre", status.error));
  // Samples need the room, and the header still shows the phase.
  fill(byId("notices"), view() !== "samples" && failure, view() === "overview" && status?.warnings.map((warning) =>
    el(`div.notice.${warning.name === "no_learner" ? "bad" : "warning"}`,
      el("strong", sentence(warning.text)), el("p", withCode(warning.advice)))));
}

/** All that needs only the status. */
function show() {
  for (const name of VIEWS) {
    byId(`view-${name}`).hidden = name !== view();
    Object.assign(byId(`to-${name}`), { href: link({}, name), ariaCurrent: name === view() ? "page" : null });
  }
  showOffline();
  if (!run) return;
  const present = known();
  showHeader(present);
  showNotices(present.status);
  if (view() === "overview") showOverview(present);
  if (view() === "errors") showErrors(present.status);
}

/** The curves or the samples. */
async function load() {
  if (!run) return;
  let refusal;
  loading += 1;
  try {
    if (view() === "overview") await refreshCharts(run.status);
    if (view() === "samples") await refreshSamples(run.status);
  } catch (error) {
    if (!(error instanceof NoAnswer)) refusal = error.message;
  }
  loading -= 1;
  fill(byId("refusal"), refusal && el("div.notice.bad", el("strong", "This view cannot be shown."), el("p", refusal)));
}

async function follow() {
  for (;;) {
    try {
      run = await get("status", { pause_s: run && !offline ? 1 : 0 });
      [heardAt, offline] = [Date.now(), false];
    } catch {
      offline = true;
    }
    show();
    if (offline) await new Promise((resolve) => setTimeout(resolve, 1000));
    // A background tab loads only at the end, since the dashboard of `rollstream run` then goes.
    else if (!loading && (!document.hidden || ended())) load();
  }
}

function redraw() {
  show();
  load();
}

addEventListener("hashchange", redraw);
document.addEventListener("visibilitychange", () => document.hidden || redraw());
show();
follow();
