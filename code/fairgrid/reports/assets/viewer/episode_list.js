// The list of a run's episodes. It is one tab stop, and the up and down arrows move within it.

const FILTERS = new Map([
  ["all", () => true],
  // In an exact run, "won" lists the tasks that are more likely won, and "lost" all that can be lost.
  ["won", ({ ending }, { exact }) => (exact ? exact.success >= 0.5 : ending === "won")],
  ["lost", ({ ending }, { exact }) => (exact ? exact.success < 1 - 1e-9 : ending !== "won")],
  ["invalid", ({ invalid }) => invalid > 0],
  ...Object.keys(causeDescriptions).map((cause) => [cause, ({ loss }, { exact }) => (exact ? exact.causes[cause] > 0 : loss?.cause === cause)]),
]);
const MARKS = { won: "✓", lost: "✗", stopped: "…" };
let cachedList = { key: null, episodes: [] }; // each episode has its task's id, its rollout, its initial step and its button

const classifyProbability = (success) => (success >= 0.9 ? "won" : success >= 0.5 ? "uncertain" : "lost");

function matchesSearch(task, search) {
  const query = search.trim().toLowerCase();
  return task.id.startsWith(query) || [task.label, task.mission].some((text) => text?.toLowerCase().includes(query));
}

/** Lists the episodes that match the route's filter and search, and returns them. */
function listEpisodes({ run: name, filter, search }, onSelect) {
  const key = JSON.stringify([name, filter, search]);
  if (key === cachedList.key) return cachedList.episodes;
  const [rows, episodes] = [document.createDocumentFragment(), []];
  for (const task of findRun(name)?.tasks ?? []) {
    const matching = task.rollouts.filter((item) => FILTERS.get(filter)(item, task));
    if (!matching.length || !matchesSearch(task, search)) continue;
    const buttons = matching.map(({ rollout, ending, loss }) => {
      const step = (loss?.cause === filter && loss.decisive_step) || 1;
      const description = task.exact ? "success probability" : `rollout ${rollout}, ${ending}${loss ? `: ${loss.cause}` : ""}`;
      const mark = task.exact ? formatPercent(task.exact.success) : MARKS[ending];
      const button = createElement("button", { className: task.exact ? classifyProbability(task.exact.success) : ending, title: description, tabIndex: -1 }, mark);
      button.onclick = () => onSelect({ task: task.id, rollout, step });
      episodes.push({ task: task.id, rollout, step, button });
      return button;
    });
    const level = createElement("small", {}, task.label ?? "");
    rows.append(createElement("div", {}, createElement("code", {}, task.id.slice(0, 8)), createElement("span", {}, ...buttons), level));
  }
  $("tasks").replaceChildren(episodes.length ? rows : "No such episodes.");
  cachedList = { key, episodes };
  return episodes;
}

function markSelected(episode) {
  const selected = cachedList.episodes.find(({ task, rollout }) => task === episode?.task.id && rollout === episode.rollout);
  for (const button of $("tasks").querySelectorAll('[tabindex="0"]')) {
    button.tabIndex = -1;
    button.removeAttribute("aria-current");
  }
  const tabStop = (selected ?? cachedList.episodes[0])?.button;
  if (tabStop) tabStop.tabIndex = 0;
  if (!selected) return;
  tabStop.setAttribute("aria-current", "true");
  const [list, row] = [$("tasks"), tabStop.closest("div")];
  list.scrollTop = clamp(list.scrollTop, row.offsetTop + row.offsetHeight - list.clientHeight, row.offsetTop);
}

$("tasks").onkeydown = (event) => {
  const move = { ArrowUp: -1, ArrowDown: 1 }[event.key];
  if (!move) return;
  event.preventDefault();
  const next = cachedList.episodes[cachedList.episodes.findIndex(({ button }) => button === event.target) + move];
  next?.button.focus();
  next?.button.click();
};
