// An episode, turn by turn: each reply, what it earned, and what the model was told.

import { el, figure, plural } from "./page.js";

/** `marked` turns a text into nodes, with the filter's text highlighted. */
export function episodeView(episode, marked) {
  const { observation, turns, error } = episode;
  if (turns[0]?.told) return agentView(episode, marked);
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

/** An agent's requests as conversations. Where several go on from one reply, each is a branch. */
function agentView({ turns, error, limit, final_reply }, marked) {
  const following = Map.groupBy(turns.keys(), (index) => turns[index].follows);
  const said = (role, text) => el("div.text.observation", el("b", `${role}: `), marked(text));
  const replyView = (turn, index) => el("div.turn",
    el("span.muted", index + 1),
    el("div.text.reply", turn.reply ? marked(turn.reply) : el("span.muted", "(empty)")),
    el("span", tags(turn),
      turn.forked && el("span.tag", { title: "its context did not extend an earlier one" }, "fork"),
      turn.unread && el("span.tag.warning", { title: "the client had hung up" }, "unread")));
  const after = (parent) => {
    const nodes = [];
    let next = following.get(parent) ?? [];
    for (; next.length === 1; next = following.get(next[0]) ?? []) nodes.push(exchange(next[0]));
    return [nodes, next.map((index) => el("div.branch", exchange(index), after(index)))].flat();
  };
  const exchange = (index) => el("div.exchange",
    turns[index].told.map(({ role, text }) => said(role, text)), replyView(turns[index], index));
  return el("div.turns", after(null),
    final_reply != null && said("returned", final_reply),
    limit && said("limit", limit),
    error && el("div.text.observation.bad", marked(error)));
}

function tags({ reward, parts = {}, tool_calls, tool_failures }) {
  const title = Object.entries(parts).map(([name, value]) => `${name} ${figure(value)}`).join(", ") || "reward";
  return [
    reward !== 0 && el(`b.tag.${reward > 0 ? "good" : "bad"}`, { title }, `${reward > 0 ? "+" : ""}${figure(reward)}`),
    tool_failures ? el("span.tag.warning", `${plural(tool_failures, "call")} failed`)
      : tool_calls > 0 && el("span.tag", plural(tool_calls, "call")),
  ];
}
