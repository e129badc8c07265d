// Reward errors and set-aside messages, with their tracebacks.

import { linkWith, query } from "./address.js";
import { byId, el, empty, fill, plural } from "./page.js";

export function showErrors(status) {
  const counts = Object.entries(status?.problem_counts ?? {});
  fill(byId("view-errors"), counts.length
    ? counts.map(([key, count]) => kind(key, count, status.problems.filter((each) => `${each.kind}/${each.name}` === key)))
    : !status?.error && empty("No errors", "Reward errors and set-aside messages would show here, with their tracebacks."));
  // Set afterwards, so that opening one does not count as a change to the list.
  const opened = query().getAll("open");
  for (const details of byId("view-errors").querySelectorAll("details")) {
    details.open = opened.includes(details.key);
  }
}

function kind(key, count, problems) {
  const name = key.slice(key.indexOf("/") + 1);
  const title = {
    reward_errors: `The reward “${name}” failed in ${plural(count, "group")}`,
    worker_errors: `${plural(count, name === "reward" ? "reward worker" : name)} ended with an error`,
    episode_errors: `${plural(count, "episode")} failed`,
  }[key.split("/")[0]] ?? `${plural(count, "message")} set aside: ${name}`;
  return el("div.card.problems",
    el("h2", title, problems.length < count && el("span.muted", ` · the latest ${problems.length} are kept`)),
    problems.toReversed().map(problem));
}

function problem({ time, task_id, error, headline }) {
  const key = `${task_id}-${time}`;
  const toggle = (event) => {
    event.preventDefault();
    location.replace(linkWith("open", key, !event.currentTarget.parentNode.open));
  };
  return el("details", { key },
    el("summary", { onclick: toggle },
      el("span.muted", `${new Date(1000 * time).toLocaleString()} · task ${task_id} `), el("code", headline)),
    el("pre", error));
}
