// Whether the run is learning, whether it is healthy, and the pipeline as a picture.

import { link } from "./address.js";
import { byId, duration, el, empty, figure, fill, plural, sentence, stepRange, sum, whole } from "./page.js";

export function showOverview({ status, now, dir }) {
  byId("pipeline").hidden = !status;
  byId("pools").hidden = status?.metrics["curriculum/new"] == null;
  if (!status) {
    fill(byId("tiles"), empty("Waiting for the learner", "Nothing has been written to ", el("code", dir),
      " yet. Loading a model can take minutes; this page follows by itself."));
    return;
  }
  // Some algorithms optimise another metric than the reward. Others' objectives may be mixed in beside it.
  const own = Object.entries(status.objectives).filter(([name]) => name.startsWith(`${status.algorithm}/`));
  // Under a curriculum, the reward of the drawn prompts falls whenever easy ones retire.
  const titles = { ...Object.fromEntries(own), "curriculum/reward": "Reward of all rows", reward: "Reward", ...status.objectives };
  for (const trend of status.trends) trend.lowerIsBetter = status.minimised?.some((name) => trend.metric.endsWith(name));
  const [main] = Object.keys(titles).flatMap((name) => status.trends.filter(({ metric }) => metric === name));
  fill(byId("tiles"),
    progress(status, now),
    training(main, titles),
    heldOut(status),
    health(status));
  fill(byId("pipeline"), pipeline(status));
  if (!byId("pools").hidden) fill(byId("pools"), pools(status.metrics));
}

const tile = (title, value, ...notes) => el("div.card.tile", el("h2", title), el("div.value", value), notes);

function progress({ phase, step, steps, step_s, time }, now) {
  const left = steps > step && step_s && `about ${duration((steps - step) * step_s)} left`;
  const event = phase === "silent" || phase === "offline" ? "last heard" : "ended";
  const when = phase === "running" ? left : `${event} ${duration(now - time)} ago`;
  return tile("Step", [whole(step), steps > 0 && el("small", ` of ${whole(steps)}`)],
    steps > 0 && el("progress", { max: steps, value: step }),
    el("p", [step_s && `${duration(step_s)} a step`, when].filter(Boolean).join(", ") || "no step yet"));
}

function change({ first, last, lowerIsBetter }) {
  if (first == null) return figure(last);
  const gain = lowerIsBetter ? first - last : last - first;
  const direction = gain > 0 ? "good" : gain < 0 ? "bad" : "";
  return [el("small", `${figure(first)} → `), el(`span.${direction}`, figure(last))];
}

function training(trend, titles) {
  if (!trend) return tile("Reward", "–", el("p", "no step yet"));
  const steps = trend.steps === 1 ? "step" : `${trend.steps} steps`;
  return tile(titles[trend.metric], change(trend),
    el("p", trend.first == null ? `the latest ${steps}` : `the first and the latest ${steps}`));
}

/** A tile for each set. */
function heldOut({ trends, metrics, evaluating, phase, objectives }) {
  const headline = new RegExp(`^eval/(.+?)/(${["reward", "pass@1", ...Object.keys(objectives)].join("|")})$`, "s");
  const now = evaluating && phase === "running";
  const scores = trends.flatMap((trend) => {
    const [, set, name] = trend.metric.match(headline) ?? [];
    return set ? { ...trend, set, name } : [];
  });
  if (!scores.length) return tile("Held out", "–", el("p", now ? "evaluating now" : "not evaluated"));
  return [...new Set(scores.map(({ set }) => set))].map((set) => {
    const own = scores.filter((score) => score.set === set);
    const main = own.find(({ name }) => name === "pass@1") ?? own[0];
    const at = `at step ${stepRange(...["min", "max"].map((end) => metrics[`eval/${set}/version_${end}`] ?? main.at_step))}`;
    const when = main.first != null ? `before training and ${at}` : main.at_step ? at : "before training";
    return tile(`Held out: ${set}, ${main.name}`, change(main),
      own.map((score) => score !== main && el("div.also", `${score.name} `, change(score))),
      el("p", when, now && "; evaluating now"));
  });
}

function health({ phase, warnings, problem_counts, ledger }) {
  const errors = sum(Object.values(problem_counts));
  const [tone, verdict] = phase === "failed" ? ["bad", "Failed"]
    : phase === "silent" ? ["bad", "No learner"]
    : phase === "offline" ? ["muted", "Unknown"]
    : warnings.length ? ["warning", plural(warnings.length, "warning")]
    : ["good", "No warnings"];
  return tile("Health", el(`span.${tone}`, verdict), el("p",
    errors ? el("a", { href: link({}, "errors") }, plural(errors, "error")) : "0 errors",
    `, ${plural(sum(Object.values(ledger.dropped)), "task")} dropped`));
}

function pipeline(status) {
  const { bottleneck, queues, metrics, roles = ["generator", "reward"] } = status;
  const live = status.phase === "running";
  const stage = (role, title, ...body) => {
    const limit = bottleneck?.role === role;
    return el(`div.stage.${role}.${limit ? "limit" : ""}`, el("h3", title, limit && el("em", "bottleneck")), body);
  };
  const workers = (role, title) => {
    const own = status.workers.filter((worker) => worker.role === role);
    return stage(role, `${title} (${own.length})`,
      own.length ? el("ul", own.map((worker) => workerRow(worker, status.step))) : el("p.bad", "none is live"));
  };
  const waiting = (name) => queues[name]?.waiting ?? 0;
  const rate = metrics["perf/trained_tokens_per_s"];
  const verdict = !bottleneck ? (live ? "The bottleneck shows after the first steps." : "Too few steps were seen to name a bottleneck.")
    : live ? sentence(bottleneck.text) : `While it last ran: ${bottleneck.text}.`;
  return [
    el("p.verdict", el("strong", "Pipeline"), verdict),
    live && el(`div.flow.roles-${roles.length}`,
      roles.includes("generator") && [
        queue("tasks", waiting("tasks"), waiting("evaluation-tasks")),
        workers("generator", "Generators")],
      roles.includes("teacher") && [
        queue("teacher", sum(Object.keys(queues).filter((name) => name.startsWith("teacher-")).map(waiting))),
        workers("teacher", "Teachers")],
      roles.includes("reward") && [queue("rollouts", waiting("rollouts")), workers("reward", "Reward workers")],
      queue("scored", waiting("scored") + status.ready),
      stage("learner", "Learner", el("ul", el("li",
        el("span.who", bottleneck ? `busy ${whole(100 - 100 * bottleneck.learner_waiting)}%` : rate == null ? "starting" : "training"),
        el("span.tag", `v${status.step}`),
        el("span.muted.rate", rate == null ? "no step yet" : `${figure(rate)} tokens/s`))))),
    ledgerBar(status.ledger),
  ];
}

const queue = (name, depth, heldOutDepth) => el(`div.queue.${depth ? "" : "muted"}`,
  { title: `Groups that wait in the ${name} queue` },
  el("b", whole(depth)), el("i"), el("span", name, heldOutDepth > 0 && ` (+${whole(heldOutDepth)} held out)`));

function workerRow({ host, pid, ready, version, busy, rates, engine }, step) {
  const rate = version == null
    ? `${figure(60 * (rates.groups ?? 0))} groups/min` : `${figure(rates.tokens ?? 0)} tokens/s`;
  return el("li.worker",
    el("span.who", { title: engine }, el(`i.dot.${busy ? "busy" : ""}`), `${host} · ${pid}`),
    version != null && el(`span.tag.${version < step - 1 ? "warning" : ""}`, `v${version}`),
    el("span.muted.rate", ready ? `${rate}, ${busy} in hand` : "starting"));
}

function ledgerBar({ issued, trained, dropped, in_flight }) {
  const parts = [["trained", trained], ["dropped", sum(Object.values(dropped))], ["flight", in_flight]];
  const reasons = Object.entries(dropped).map(([reason, count]) => `${whole(count)} ${reason}`).join(", ");
  return el("div.ledger",
    el("p", `${plural(issued, "task")} issued = `, key("trained", `${whole(trained)} trained + `),
      key("dropped", `${whole(parts[1][1])} dropped${reasons && ` (${reasons})`} + `),
      key("flight", `${whole(in_flight)} in flight`)),
    bar(parts));
}

const POOLS = { new: "not judged yet", active: "rewards differ", easy: "always solved", hard: "never solved" };

function pools(metrics) {
  const parts = Object.keys(POOLS).map((name) => [name, metrics[`curriculum/${name}`]]);
  const signal = metrics["curriculum/signal_ratio"];
  return [
    el("p.verdict", el("strong", "Curriculum"), `Pass ${whole(Math.ceil(metrics["curriculum/passes"]))} over the data.`,
      signal != null && ` In the last step, ${whole(100 * signal)}% of the groups had signal.`),
    el("div.ledger",
      el("p", parts.map(([name, count]) => key(name, `${whole(count)} ${name} (${POOLS[name]})  `))),
      bar(parts)),
  ];
}

const key = (name, text) => el("span", el(`i.dot.${name}`), text);

const bar = (parts) => el("div.bar", parts.filter(([, count]) => count).map(([name, count]) => {
  const part = el(`i.${name}`);
  part.style.flexGrow = count;
  return part;
}));
