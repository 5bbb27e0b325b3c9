// The viewer's controls. Each updates `route`, which alone determines what is displayed.

const PLAY_MS = 250;
const panes = ["", "beside-"].map((prefix) => new Pane(prefix, (step) => goToStep(step + 1)));
const lastPositions = new Map(); // the rollout and step at which each run's task was last displayed
let route = DEFAULT_ROUTE;
let requestCount = 0; // so that a slow request never overwrites a later one
let timer = null;

const getVisibleEpisodes = () => panes.flatMap((pane) => pane.episode ?? []);
const getLastStep = () => Math.max(0, ...getVisibleEpisodes().map((episode) => episode.steps)) + 1;
const getCurrentStep = () => Math.min(route.step, getLastStep());
const makeKey = (run, task) => JSON.stringify([run, task]);

/** Returns the route with defaults for its missing or invalid fields. */
function normalizeRoute(requested) {
  const run = requested.run || $("viewer").dataset.defaultRun || (runs.find((item) => item.tasks.length) ?? runs[0]).name;
  const normalized = { ...requested, run, filter: FILTERS.has(requested.filter) ? requested.filter : "all" };
  const episodes = listEpisodes(normalized, navigate);
  const first = episodes.find(({ step }) => step > 1) ?? episodes[0]; // an exact run's path may not show the cause
  if (!requested.task && !first) return normalized;
  if (!requested.task) return { ...normalized, task: first.task, rollout: first.rollout, step: requested.step > 1 ? requested.step : first.step };
  const prefixMatch = runs.flatMap((item) => item.tasks).find((task) => task.id.startsWith(requested.task.toLowerCase()));
  return { ...normalized, task: prefixMatch?.id ?? requested.task };
}

function formatAbsence(name) {
  if (!findRun(name)) return "This report has no such run.";
  if (!findRun(name).tasks.length) return "This run has no finished episodes.";
  return route.task ? `Task ${route.task.slice(0, 12)} was not played in this run.` : "No episode is chosen.";
}

async function openRoute(requested) {
  pause();
  route = normalizeRoute(requested);
  for (const name of ["run", "beside", "filter", "search"]) $(name).value = route[name];
  const request = ++requestCount;
  $("viewer").ariaBusy = "true";
  const names = [route.run, route.beside];
  const episodes = await Promise.all(
    [route.rollout, route.besideRollout].map((rollout, side) => loadEpisode(findRun(names[side]), route.task, rollout)),
  );
  if (request !== requestCount) return;
  const stepCount = Math.max(...episodes.map((episode) => episode?.steps ?? 0));
  panes.forEach((pane, side) => pane.open(names[side], episodes[side], formatAbsence(names[side]), stepCount));
  panes[0].parts.rollout.hidden = true; // the list chooses for the first pane
  panes[1].parts.rollout.hidden = !(episodes[1]?.task.rollouts.length > 1);
  panes[1].root.hidden = !route.beside;
  $("panes").classList.toggle("two", Boolean(route.beside));
  for (const control of document.querySelectorAll(".controls > *")) control.disabled = !getVisibleEpisodes().length;
  $("next-loss").disabled = !listRegretSteps().length;
  $("step").max = getLastStep();
  markSelected(episodes[0]);
  showStep();
  $("viewer").ariaBusy = "false";
}

function navigate(changes, pushHistory = true) {
  lastPositions.set(makeKey(route.run, route.task), { rollout: route.rollout, step: route.step });
  if (pushHistory) writeRoute(route, false); // the initial route is not in the URL until navigation leaves it
  openRoute({ ...route, ...changes });
  writeRoute(route, pushHistory);
}

function showStep() {
  $("step").value = getCurrentStep();
  for (const pane of panes) pane.show(getCurrentStep() - 1);
  if (getCurrentStep() === getLastStep()) pause();
}

function goToStep(step) {
  route = { ...route, step: clamp(step, 1, getLastStep()) };
  writeRoute(route, false);
  showStep();
}

/** Filters the list, keeping the selected episode if it matches, or else its task if possible. */
function applyFilter(changes, pushHistory) {
  const episodes = listEpisodes({ ...route, ...changes }, navigate);
  const taskEpisodes = episodes.filter(({ task }) => task === route.task);
  const selected = taskEpisodes.find(({ rollout }) => rollout === panes[0].episode?.rollout);
  const { task, rollout, step } = selected ?? taskEpisodes[0] ?? episodes[0] ?? {};
  const keepsPosition = !episodes.length || (selected && step === 1);
  navigate(keepsPosition ? changes : { ...changes, task, rollout, step }, pushHistory);
}

function listRegretSteps() {
  const steps = getVisibleEpisodes().flatMap(({ regrets }) => (regrets ?? []).flatMap((regret, step) => (regret ? [step + 1] : [])));
  return steps.sort((first, second) => first - second);
}

function pause() {
  timer = clearInterval(timer);
  $("play").textContent = "Play";
}

$("play").onclick = () => {
  if (timer) return pause();
  if (getCurrentStep() === getLastStep()) goToStep(1);
  timer = setInterval($("forward").onclick, PLAY_MS);
  $("play").textContent = "Pause";
};
$("back").onclick = () => goToStep(getCurrentStep() - 1);
$("forward").onclick = () => goToStep(getCurrentStep() + 1);
$("step").oninput = () => goToStep($("step").valueAsNumber);
$("next-loss").onclick = () => goToStep(listRegretSteps().find((step) => step > getCurrentStep()) ?? listRegretSteps()[0]);
$("run").onchange = ({ target }) => navigate({ run: target.value, ...lastPositions.get(makeKey(target.value, route.task)) });
$("beside").onchange = ({ target }) => navigate({ beside: target.value, besideRollout: route.rollout });
panes[1].parts.rollout.onchange = ({ target }) => navigate({ besideRollout: Number(target.value) });
$("filter").onchange = ({ target }) => applyFilter({ filter: target.value }, true);
$("search").oninput = ({ target }) => applyFilter({ search: target.value }, false);
for (const link of document.querySelectorAll("#to-viewer, .viewer-link")) {
  link.onclick = (event) => {
    event.preventDefault(); // the URL fragment holds the route, so "#viewer" must not replace it
    const target = parseRoute(link.hash);
    if (target) navigate(target);
    $("viewer").scrollIntoView();
    $("viewer").focus();
  };
}

document.onkeydown = (event) => {
  const button = { arrowleft: "back", arrowright: "forward", p: "play", l: "next-loss" }[event.key.toLowerCase()];
  if (!button || event.target === $("search") || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  $(button).click();
};
window.onhashchange = () => openRoute(readRoute() ?? DEFAULT_ROUTE);
window.onpagehide = flushRoute;

$("run").append(...runs.map(({ name }) => new Option(name, name)));
$("beside").append(...runs.map(({ name }) => new Option(`Beside: ${name}`, name)));
const listCauses = (task) => (task.exact ? Object.keys(task.exact.causes) : task.rollouts.flatMap(({ loss }) => loss?.cause ?? []));
const foundCauses = new Set(runs.flatMap(({ tasks }) => tasks.flatMap(listCauses)));
$("causes").append(...[...foundCauses].sort().map((cause) => new Option(`Cause: ${cause}`, cause)));
$("causes").hidden = !foundCauses.size;
$("run").hidden = runs.length < 2;
const initialRoute = readRoute();
await openRoute(initialRoute ?? DEFAULT_ROUTE);
if (initialRoute) $("viewer").scrollIntoView();
