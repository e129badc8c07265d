// A group: its prompt, and its completions side by side.

import { episodeView } from "./episodes.js";
import { imagesView } from "./images.js";
import { centre, el, figure, plural, whole } from "./page.js";

export const tone = (advantage) => (advantage > 1e-9 ? "good" : advantage < -1e-9 ? "bad" : "muted");

/** A function that turns a text into nodes, with the searched text highlighted. */
function marker(searched) {
  if (!searched) return (text) => text;
  const pattern = new RegExp(`(${searched.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "iu");
  return (text) => text.split(pattern).map((part, index) => (index % 2 ? el("mark", part) : part));
}

/** Scrolls each box to its first match, and the page to the first one that the filter let through. */
export function revealMatches(view) {
  for (const box of [...view.querySelectorAll(".text, .extra, .turns")].reverse()) {
    const mark = box.querySelector("mark");
    if (mark) centre(mark, box);
  }
  const first = view.querySelector(".completion:not(.passed-over) mark") ?? view.querySelector("mark");
  first?.scrollIntoView({ block: "nearest" });
}

export function groupView(group, searched) {
  const { advantages, completions } = group;
  const marked = marker(searched);
  const order = [...completions.keys()].sort((a, b) => advantages[b] - advantages[a]);
  const long = group.episodes || completions.some((text) => text.length > 400);
  const message = (role, text) => el("div.message", el("h3", role), el("div.text", marked(text)));
  return el("div",
    el("div.card.prompt",
      group.prompt.map(({ role, content }) => message(role, content)),
      group.images && el("div.message", el("h3", "images"), imagesView(group.images)),
      group.answer != null && message("answer", group.answer),
      group.reference != null && group.reference !== group.answer && message("reference", group.reference)),
    el("p.muted.caption",
      [`Step ${whole(group.step)}`, `task ${group.task_id}`, group.origin].filter(Boolean).join(" · "),
      ` · ${plural(completions.length, "completion")}, highest advantage first`,
      el("span.keys", el("kbd", "j"), " older ", el("kbd", "k"), " newer")),
    el(`div.completions.${long ? "long" : ""}`, order.map((index) => completionView(group, index, marked))));
}

function completionView(group, index, marked) {
  const [text, advantage, versions] = [group.completions[index], group.advantages[index], group.versions[index]];
  const spanned = versions.length > 1 ? `v${Math.min(...versions)}–${Math.max(...versions)}` : versions.map((each) => `v${each}`)[0];
  const episode = group.episodes?.[index];
  const score = (name, value) => el("span.tag", `${name} `, el("b", value == null ? "unscored" : figure(value)));
  const total = group.total_rewards[index];
  const scores = Object.entries(group.rewards).map(([name, values]) => [name, values[index]]);
  return el(`section.card.completion.${tone(advantage)}-edge.${group.passing[index] ? "" : "passed-over"}`,
    el("div.scores",
      el(`b.${tone(advantage)}`, { title: "advantage" }, `${advantage > 0 ? "+" : ""}${advantage.toFixed(2)}`),
      scores.map((each) => score(...each)),
      total != null && scores.some(([, value]) => value !== total) && score("total", total)),
    episode ? episodeView(episode, marked) : el("div.text", text ? marked(text) : el("span.muted", "(empty)")),
    imagesView(episode?.images),
    Object.entries(group.extras).map(([name, values]) =>
      values.length === group.completions.length && el("p.extra", el("b", `${name}: `), marked(values[index]))),
    el("footer", [episode && plural(episode.turns.length, "turn"), plural(group.lengths[index], "token"), spanned].filter(Boolean).join(" · "),
      (episode ? episode.ending !== "done" : group.finish_reasons[index] === "length")
        && el("span.tag.warning", episode?.ending.replace("_", " ") ?? "truncated")));
}
