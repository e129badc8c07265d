// The list of groups. It follows the run until the reader picks a group or sets a filter.

import { link, path, query } from "./address.js";
import { filter, showFilter } from "./filter.js";
import { groupView, revealMatches, tone } from "./group.js";
import { byId, centre, el, empty, figure, fill, loader, whole } from "./page.js";

const PAGE = 40;
const MOST_ROWS = 2000;
const loadList = loader("groups", (answer) => (list = answer));
const loadGroup = loader("group", drawGroup);
let list = { groups: [] };
/** What the list was asked for: the filter, the group that it surrounds, and the run's step at the time. */
let listing = {};
let status, scrolledTo;
let moving = Promise.resolve();

const pathOf = ({ step, task_id }) => `samples/${step}/${encodeURIComponent(task_id)}`;
const indexOf = (wanted) => list.groups.findIndex((group) => pathOf(group) === pathOf(wanted));
const rows = () => Math.min(Math.max(parseInt(query().get("rows")) || 0, PAGE), MOST_ROWS);
const following = () => /^samples\/?$/.test(path());
const current = () => (following() ? list.groups[0] : picked());

function picked() {
  const [, step, task] = path().match(/^samples\/(\d{1,15})\/(.+)$/s) ?? [];
  // Unlike decodeURIComponent, this does not throw on a stray "%".
  return task && { step: Number(step), task_id: new URLSearchParams(`task=${task}`).get("task") };
}

export async function refreshSamples(latest = status, afresh = false) {
  status = latest;
  showFilter(status);
  const behind = list.newer || (listing.step !== status?.step && !filter().length && rows() === PAGE);
  if (afresh || listing.filter !== String(filter()) || (picked() ? indexOf(picked()) < 0 : behind)) {
    listing = { filter: String(filter()), around: picked() ?? {}, step: status?.step };
  }
  await loadList([...filter(), ["limit", rows()], ...Object.entries(listing.around)], listing.step);
  drawList();
  const wanted = current();
  // One that was missing is asked for again once the list has it.
  await loadGroup(wanted && [...filter(), ["step", wanted.step], ["task_id", wanted.task_id]],
    wanted ? indexOf(wanted) < 0 : [path(), filter()]);
}

function drawList() {
  const open = current() ? indexOf(current()) : -1;
  byId("newer").hidden = !list.newer && listing.step === status?.step;
  byId("older").hidden = !list.more;
  fill(byId("groups"), list.groups.map((group) => el("a", { href: link({}, pathOf(group)) },
    el("span.line", el("b", `step ${whole(group.step)}`),
      el("span.strip", group.advantages.toSorted((a, b) => b - a).slice(0, 16).map((each) => el(`i.${tone(each)}`)))),
    el("span.snippet", group.prompt),
    el("span.muted.means", Object.entries(group.means).map(([name, mean]) => `${name} ${figure(mean)}`).join(" · ")))));
  const links = [...byId("groups").children];
  links.forEach((row, index) => (row.ariaCurrent = index === open ? "true" : null));
  const place = String([path(), filter(), Object.values(listing.around)]);
  if (open >= 0 && place !== scrolledTo) {
    centre(links[open], byId("list"));
    scrolledTo = place;
  }
}

function drawGroup(group) {
  const view = group ? groupView(group, query().get("text")) : nothing();
  // Once somebody begins to read, the next step must not take the group away.
  const keep = () => group && following() && location.replace(link({}, pathOf(group)));
  byId("group").replaceChildren(Object.assign(view, { onpointerdown: keep, onpointermove: keep, onwheel: keep }));
  if (!following()) scrollTo({ top: 0 });
  revealMatches(view);
}

function nothing() {
  if (picked()) return empty("This group is no longer kept", "Samples rotate, and a resume can take a step back.");
  if (!following()) return empty("This address names no group", "Pick one from the list.");
  if (filter().length) return empty("No group matches", "Only the groups in samples.jsonl are searched.");
  return empty("No samples yet", "Each step keeps as many groups as ", el("code", "run.samples_per_step"), " says.");
}

/** To an older group, or a newer one. At either end, the list is fetched again around the present one. */
async function move(by) {
  const from = current();
  if (!from) return;
  if (!list.groups[indexOf(from) + by]) await refreshSamples(status, true);
  const next = list.groups[indexOf(from) + by];
  if (next && path().startsWith("samples")) location.replace(link({}, pathOf(next)));
}

byId("newer").onclick = () => {
  listing = {};
  location.assign(link({ rows: "" }, "samples"));
  refreshSamples();  // the address may be as it was
};
byId("older").onclick = () => location.assign(rows() < MOST_ROWS
  ? link({ rows: Math.min(2 * rows(), MOST_ROWS) }) : link({ rows: "" }, pathOf(list.groups.at(-1))));
addEventListener("keydown", (event) => {
  const by = { j: 1, k: -1 }[event.key];
  if (by && !byId("view-samples").hidden && !event.target.form && !event.ctrlKey && !event.metaKey) {
    moving = moving.then(() => move(by)).catch(() => {});  // the next refresh shows what went wrong
  }
});
