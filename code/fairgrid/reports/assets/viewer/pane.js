// One episode at one step. The viewer has two panes, and shows the second for a run beside the first.

class Pane {
  /** Its parts get ids that start with `prefix`. `onStep` is called with a 0-based step when the reader clicks one. */
  constructor(prefix, onStep) {
    this.root = $("pane").content.firstElementChild.cloneNode(true);
    this.parts = {};
    for (const node of this.root.querySelectorAll("[data-part]")) {
      node.id = prefix + node.dataset.part;
      this.parts[node.dataset.part] = node;
    }
    this.parts.timeline.onclick = (event) => onStep(getStepAtPointer(this.parts.timeline, event));
    this.parts.decisive.onclick = () => onStep(this.episode.loss.decisive_step - 1);
    $("panes").append(this.root);
  }

  /** Displays `episode`, or the message `absence` if it is null. */
  open(name, episode, absence, stepCount) {
    const { parts } = this;
    this.episode = episode;
    this.root.classList.toggle("absent", !episode);
    setText(parts.name, name);
    setText(parts.absent, episode ? "" : absence);
    setText(parts.title, episode && formatTitle(episode));
    setText(parts.outcome, episode && formatOutcome(episode));
    if (!episode) return;
    setText(parts.diagnosis, formatDiagnosis(episode));
    setText(parts.decisive, episode.loss?.decisive_step && `Decisive step: ${episode.loss.decisive_step}`);
    const rollouts = episode.task.rollouts.map(({ rollout, ending }) => new Option(`Rollout ${rollout}: ${ending}`, rollout));
    parts.rollout.replaceChildren(...rollouts);
    parts.rollout.value = episode.rollout;
    setText(parts.legend, formatLegend(episode));
    positionPromptText(parts, episode);
    drawTimeline(parts.timeline, episode, stepCount);
  }

  /** Displays `step`, clamped to the episode's length. */
  show(step) {
    const { parts, episode } = this;
    if (!episode) return;
    step = Math.min(step, episode.steps);
    const turn = episode.turnByStep[step];
    moveCursor(parts.timeline, step);
    setText(parts.action, formatAction(episode, step));
    setText(parts.verdict, formatVerdict(episode, step));
    parts.verdict.className = episode.regrets?.[step] ? "loss" : "";
    setText(parts.detail, formatDetail(episode, step));
    setText(parts.reasoning, turn?.reasoning);
    const blank = turn && !turn.reply.trim();
    setText(parts.reply, blank ? (turn.reply ? "(an empty reply: only white space)" : "(an empty reply)") : turn?.reply);
    parts.reply.className = blank ? "remark" : "";
    showPrompt(parts, episode, step);
    if (turn !== this.turn) for (const box of this.root.querySelectorAll("pre")) box.scrollTo(0, 0);
    this.turn = turn;
  }
}
