// The runs and their episodes, as viewer_data.py encodes them.

const { runs, atlases, causeDescriptions } = JSON.parse($("index").textContent);
runs.forEach((run, runIndex) => {
  run.tasks.forEach((task, taskIndex) => {
    task.chunkId = `task-${runIndex}-${taskIndex}`;
    task.rollouts = task.rollouts.map(([rollout, ending, invalid, loss]) => ({ rollout, ending, invalid, loss }));
    task.label = task.factor ? `factor: ${task.factor}` : task.level;
  });
  run.byId = new Map(run.tasks.map((task) => [task.id, task]));
});

const findRun = (name) => runs.find((run) => run.name === name);

/** Returns the task's rollout with that index, or else its first. */
const findRollout = (task, index) => task.rollouts.find((item) => item.rollout === index) ?? task.rollouts[0];

async function decodeChunk(id) {
  const bytes = Uint8Array.from(atob($(id).textContent), (character) => character.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

/** Loads an episode with its run, task and chunk, or returns null if the run did not play the task. */
async function loadEpisode(run, taskId, rollout) {
  const task = run?.byId.get(taskId);
  if (!task) return null;
  const chunk = await decodeChunk(task.chunkId);
  const summary = findRollout(task, rollout);
  const episode = chunk.rollouts[task.rollouts.indexOf(summary)];
  // Each step's turn: the reply that chose it, and the prompt that it answered.
  const turnByStep = [];
  episode.turns.forEach(([steps, reply, reasoning, cause, probabilities], index) => {
    const turn = { first: turnByStep.length, steps, reply, reasoning, cause, probabilities };
    turn.messages = episode.prompts[index]?.map((message) => chunk.messages[message]);
    for (let step = 0; step < steps; step++) turnByStep.push(turn);
  });
  return { ...episode, loss: summary.loss, run, task, chunk, turnByStep, steps: episode.actions.length };
}
