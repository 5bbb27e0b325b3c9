// The viewer's route, stored in the URL fragment: #run=NAME&task=ID&rollout=0&step=10

const DEFAULT_ROUTE = { run: "", task: "", rollout: 0, step: 1, beside: "", besideRollout: 0, filter: "all", search: "" };
// Browsers ignore a page that rewrites its URL more than about 100 times in ten seconds.
const [MAX_WRITES, WRITE_WINDOW_MS, WRITE_DELAY_MS] = [40, 10_000, 200];
let recentWrites = [];
let delayedWrite = null;

function readRoute() {
  clearTimeout(delayedWrite?.timer);
  delayedWrite = null;
  return parseRoute(location.hash);
}

/** Parses a URL fragment, or returns null if it is not a route. Steps are 1-based, as displayed. */
function parseRoute(hash) {
  const fields = new URLSearchParams(hash.slice(1));
  if (!fields.has("run") && !fields.has("task")) return null;
  const parseField = ([name, defaultValue]) => {
    const text = fields.get(name) ?? String(defaultValue);
    return [name, typeof defaultValue === "string" ? text : Math.max(parseInt(text, 10) || 0, defaultValue)];
  };
  return Object.fromEntries(Object.entries(DEFAULT_ROUTE).map(parseField));
}

/** Writes `route` to the URL. With `pushHistory`, the Back button returns to the previous route. */
function writeRoute(route, pushHistory) {
  const changedFields = Object.entries(route).filter(([name, value]) => value !== DEFAULT_ROUTE[name]);
  const hash = `#${new URLSearchParams(changedFields)}`;
  const now = performance.now();
  recentWrites = recentWrites.filter((time) => now - time < WRITE_WINDOW_MS);
  if (pushHistory) flushRoute();
  if (pushHistory && hash !== location.hash && recentWrites.length < MAX_WRITES) history.pushState(null, "", hash);
  delayedWrite = { hash, timer: delayedWrite?.timer ?? setTimeout(flushRoute, WRITE_DELAY_MS) };
  if (recentWrites.length < MAX_WRITES) flushRoute();
}

function flushRoute() {
  if (!delayedWrite) return;
  clearTimeout(delayedWrite.timer);
  history.replaceState(null, "", delayedWrite.hash);
  recentWrites.push(performance.now());
  delayedWrite = null;
}
