// Formats the text about an episode and its steps. Steps are 0-based here.

/** Formats with three decimals, or with two significant digits below 0.01. */
const formatNumber = (value) => String(Number(Math.abs(value) < 0.01 ? value.toPrecision(2) : value.toFixed(3)));
const formatCount = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

function formatPercent(probability) {
  const rounded = Math.round(100 * probability);
  return rounded === 0 && probability > 0 ? "<1%" : rounded === 100 && probability < 1 - 1e-9 ? ">99%" : `${rounded}%`;
}

function formatTitle({ task, rollout }) {
  const rolloutName = task.exact ? "its likeliest path" : `rollout ${rollout}`;
  const description = [task.label, task.mission].filter(Boolean).join(": ");
  return `Task ${task.id.slice(0, 12)}, ${rolloutName}${description ? ` · ${description}` : ""}`;
}

function formatShortestLength({ shortest_length, lower_bound, best_length }) {
  if (shortest_length) return ` (shortest win ${shortest_length})`;
  return best_length ? ` (shortest win not proved: ${lower_bound} to ${best_length})` : "";
}

function formatOutcome({ run, task, ending, steps, actions, rewards, values }) {
  const invalid = actions.filter((action) => action === null).length;
  const meaning = run.success_means;
  const endingNames = meaning ? { won: "A win", lost: "Short of a win" } : { won: "Won", lost: "Lost" };
  const { exact } = task;
  const opening = exact
    ? `Success probability ${formatPercent(exact.success)}, expected reward ${formatNumber(exact.reward)}. This one path ${ending === "won" ? "succeeds" : "fails"}`
    : (endingNames[ending] ?? "Stopped");
  return (
    `${opening} after ${formatCount(steps, "action")}${formatShortestLength(task)}` +
    `, reward ${formatNumber(rewards.reduce((sum, reward) => sum + reward, 0))}` +
    (values?.length ? ` of a possible ${formatNumber(values[0])}` : "") +
    (invalid ? `, ${invalid} invalid.` : ".") +
    (meaning ? ` A win here means ${meaning}.` : "")
  );
}

/** Formats the cause of the episode's loss and, in an exact run, the probability of each cause. */
function formatDiagnosis({ task, loss }) {
  const probabilities = Object.entries(task.exact?.causes ?? {})
    .sort(([, first], [, second]) => second - first)
    .map(([cause, probability]) => `${cause} ${formatPercent(probability)}`);
  return [
    loss && `Cause: ${loss.cause} (${causeDescriptions[loss.cause]}). Furthest milestone: ${loss.milestone}.`,
    probabilities.length && `Losses over all paths: ${probabilities.join(", ")}.`,
  ].filter(Boolean).join(" ");
}

function formatLegend({ run, values }) {
  if (!values) return "The line is the reward so far. There are no exact values for this episode.";
  const meaning = "The line is the best total reward still possible. Red marks are the steps that lost value.";
  return meaning + (run.partial_view ? " These values know the whole board; the policy saw only part of it." : "");
}

function formatAction({ actions, turnByStep, steps, loss }, step) {
  if (step === steps) return "The end";
  const turn = turnByStep[step];
  const part = turn?.steps > 1 ? ` (action ${step - turn.first + 1} of ${turn.steps} in this reply)` : "";
  return `Step ${step + 1}: ${actions[step] ?? "invalid reply"}${part}${loss?.decisive_step === step + 1 ? " · the win was lost here" : ""}`;
}

function formatVerdict({ run, rewards, values, regrets, optimalMasks, steps }, step) {
  if (step === steps) return "";
  const rewardText = rewards[step] ? `Paid ${formatNumber(rewards[step])}. ` : "";
  if (!values) return rewardText;
  const optimal = run.actions.filter((_, action) => (optimalMasks[step] >> action) & 1);
  const qualifier = run.partial_view ? ", knowing the whole board" : "";
  if (regrets[step]) return `${rewardText}Lost ${formatNumber(regrets[step])} of value. Best${qualifier}: ${optimal.join(" or ")}.`;
  return `${rewardText}${optimal.length === run.actions.length ? "Every action is worth the same here" : "Optimal"}${qualifier}.`;
}

/** Formats the cause of an invalid reply, the action probabilities and the step's credit. */
function formatDetail({ run, turnByStep, credit }, step) {
  const { cause, probabilities } = turnByStep[step] ?? {};
  const probabilityTexts = (probabilities ?? [])
    .map((probability, action) => [probability, run.actions[action] ?? "invalid"])
    .filter(([probability]) => probability > 0)
    .sort(([first], [second]) => second - first)
    .map(([probability, action]) => `${action} ${formatPercent(probability)}`);
  return [
    cause && `Invalid: ${cause}.`,
    probabilityTexts.length && `Probabilities: ${probabilityTexts.join(", ")}.`,
    credit?.[step] !== undefined && `Credit in the file: ${formatNumber(credit[step])}.`,
  ].filter(Boolean).join(" ");
}

function formatCaption({ run, turnByStep, steps }, step) {
  if (!run.policy_input) return "The board. A trajectory file does not record what the policy saw.";
  if (step === steps) return "The episode is over, so nothing was sent.";
  const given = {
    prompt: "What the model was given",
    own: "What the function was given (it may have built its own prompt)",
    state: "This policy reads the state. What a model would be given",
  }[run.policy_input];
  const { first } = turnByStep[step];
  if (first === step) return `${given}${run.view === "text" ? ", as text only" : ""}:`;
  if (run.view !== "board") return `${given}, at step ${first + 1}:`;
  return `The board partway through a reply, which was not sent. The prompt is at step ${first + 1}.`;
}
