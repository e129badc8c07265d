// An episode, turn by turn: each reply, what it earned, and what the model was told.

import { el, figure, plural } from "./page.js";

/** `marked` turns a text into nodes, with the filter's text highlighted. */
export function episodeView({ observation, turns, error }, marked) {
  const told = (text) => text && el("div.text.observation", marked(text));
  const turnView = (turn, index) => el("div.turn",
    el("span.muted", index + 1),
    el("div.text.reply", turn.reply ? marked(turn.reply) : el("span.muted", "(empty)")),
    el("span", tags(turn)),
    turn.search && el("p.extra", turn.search.map(({ action, prior, visits }) =>
      [marked(action), `: ${plural(visits, "visit")}, prior ${prior.toFixed(2)}\n`])),
    told(turn.observation));
  return el("div.turns", told(observation), turns.map(turnView), error && el("div.text.observation.bad", marked(error)));
}

function tags({ reward, parts = {}, tool_calls, tool_failures }) {
  const title = Object.entries(parts).map(([name, value]) => `${name} ${figure(value)}`).join(", ") || "reward";
  return [
    reward !== 0 && el(`b.tag.${reward > 0 ? "good" : "bad"}`, { title }, `${reward > 0 ? "+" : ""}${figure(reward)}`),
    tool_failures ? el("span.tag.warning", `${plural(tool_failures, "call")} failed`)
      : tool_calls > 0 && el("span.tag", plural(tool_calls, "call")),
  ];
}
