// Reading completions. The list follows the run until the reader picks a group or sets a filter.

import { episodeView } from "./episodes.js";
import { byId, el, empty, figure, fill, latestOnly, plural, whole } from "./page.js";

const PAGE = 40;
const form = byId("filter");
const fetchGroups = latestOnly("groups");
const fetchGroup = latestOnly("group");
let limit = PAGE;
let groups = [];
let listedStep, runStep, opened, typing;

const link = ({ step, task_id }) => `#samples/${step}/${encodeURIComponent(task_id)}`;
const filter = () => [...new FormData(form)].filter(([, value]) => value !== "");
const filtering = () => filter().some(([name]) => name !== "reward");
const tone = (advantage) => (advantage > 1e-9 ? "good" : advantage < -1e-9 ? "bad" : "muted");

function picked() {
  const [, step, task] = location.hash.split("/");
  return task && { step: Number(step), task_id: decodeURIComponent(task) };
}

export async function refreshSamples(status) {
  runStep = status?.step ?? 0;
  const names = Object.keys(status?.metrics ?? {}).map((name) => name.match(/^rewards\/(.+)\/missing_ratio$/)?.[1]);
  for (const name of [...names.filter(Boolean), ""]) {
    if (![...form.reward.options].some((option) => option.value === name)) {
      form.reward.add(el("option", { value: name }, `${name || "advantage"} is`));
    }
  }
  const following = !picked() && !filtering() && limit === PAGE;
  if (listedStep === undefined || (following && listedStep !== runStep)) await list();
  byId("newer").hidden = listedStep === runStep;
  await open();
}

async function list() {
  const step = runStep;
  const answer = await fetchGroups([...filter(), ["limit", limit]]);
  if (!answer) return;
  [groups, listedStep] = [answer.groups, step];
  byId("newer").hidden = true;
  byId("older").hidden = !answer.more || limit >= 2000;
  fill(byId("groups"), groups.map((group) => el("a", { href: link(group) },
    el("span.line", el("b", `step ${whole(group.step)}`),
      el("span.strip", group.advantages.slice(0, 16).toSorted((a, b) => b - a).map((each) => el(`i.${tone(each)}`)))),
    el("span.snippet", group.prompt),
    el("span.muted.means", Object.entries(group.means).map(([name, mean]) => `${name} ${figure(mean)}`).join(" · ")))));
}

async function open() {
  const wanted = picked() || groups[0];
  for (const row of byId("groups").children) row.ariaCurrent = wanted && row.hash === link(wanted) ? "true" : null;
  const key = JSON.stringify([wanted && link(wanted), filter()]);
  if (key === opened) return;
  const group = wanted ? await fetchGroup([...filter(), ["step", wanted.step], ["task_id", wanted.task_id]]) : null;
  if (group === undefined) return;
  opened = key;
  byId("group").replaceChildren(group ? groupView(group) : nothing(wanted));
}

function nothing(wanted) {
  if (wanted) return empty("This group is no longer kept", "Samples rotate, and a resume can take a step back.");
  if (filtering()) return empty("No group matches", "Only the groups in samples.jsonl are searched.");
  return empty("No samples yet", "Each step keeps as many groups as ", el("code", "run.samples_per_step"), " says.");
}

function marked(text) {
  const wanted = form.text.value.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
  if (!wanted) return text;
  return text.split(new RegExp(`(${wanted})`, "i")).map((part, index) => (index % 2 ? el("mark", part) : part));
}

function groupView(group) {
  const { advantages, completions } = group;
  const order = [...completions.keys()].sort((a, b) => advantages[b] - advantages[a]);
  const longest = Math.max(...completions.map((text) => text.length));
  const message = (role, text) => el("div.message", el("h3", role), el("div.text", marked(text)));
  // Once somebody begins to read, the next step must not take the group away.
  const keep = () => picked() || history.replaceState(null, "", link(group));
  return el("div", { onpointerdown: keep, onpointermove: keep, onwheel: keep },
    el("div.card.prompt",
      group.prompt.map(({ role, content }) => message(role, content)),
      group.answer != null && message("answer", group.answer),
      group.reference != null && group.reference !== group.answer && message("reference", group.reference)),
    el("p.muted.caption",
      [`Step ${whole(group.step)}`, `task ${group.task_id}`, group.origin].filter(Boolean).join(" · "),
      ` · ${plural(completions.length, "completion")}, highest advantage first`,
      el("span.keys", el("kbd", "j"), " older ", el("kbd", "k"), " newer")),
    el(`div.completions.${longest > 400 || group.episodes ? "long" : ""}`, order.map((index) => completionView(group, index))));
}

function completionView(group, index) {
  const [text, advantage, versions] = [group.completions[index], group.advantages[index], group.versions[index]];
  const spanned = versions.length > 1 ? `v${versions[0]}–${versions.at(-1)}` : versions.map((each) => `v${each}`)[0];
  const episode = group.episodes?.[index];
  return el(`section.card.completion.${tone(advantage)}-edge.${group.passing[index] ? "" : "passed-over"}`,
    el("div.scores",
      el(`b.${tone(advantage)}`, { title: "advantage" }, `${advantage > 0 ? "+" : ""}${advantage.toFixed(2)}`),
      Object.entries(group.rewards).map(([name, values]) =>
        el("span.tag", `${name} `, el("b", values[index] == null ? "unscored" : figure(values[index]))))),
    episode ? episodeView(episode, marked) : el("div.text", text ? marked(text) : el("span.muted", "(empty)")),
    Object.entries(group.extras).map(([name, values]) =>
      values.length === group.completions.length && el("p.extra", el("b", `${name}: `), values[index])),
    el("footer", [episode && plural(episode.turns.length, "turn"), plural(group.lengths[index], "token"), spanned].filter(Boolean).join(" · "),
      (episode ? episode.ending !== "done" : group.finish_reasons[index] === "length")
        && el("span.tag.warning", episode?.ending.replace("_", " ") ?? "truncated")));
}

function refilter() {
  clearTimeout(typing);
  typing = setTimeout(async () => {
    if (!form.reportValidity()) return;
    limit = PAGE;
    history.replaceState(null, "", "#samples");
    await list();
    await open();
  }, 200);
}

form.oninput = form.onreset = refilter;
form.onsubmit = (event) => event.preventDefault();
byId("newer").onclick = refilter;
byId("older").onclick = () => {
  limit = Math.min(2 * limit, 2000);
  list().then(open);
};
addEventListener("keydown", (event) => {
  const current = document.querySelector("#groups [aria-current]");
  const next = { j: current?.nextElementSibling, k: current?.previousElementSibling }[event.key];
  if (next && !byId("view-samples").hidden && !form.contains(event.target) && !event.ctrlKey && !event.metaKey) {
    location.replace(next.hash);
    next.scrollIntoView({ block: "nearest" });
  }
});
