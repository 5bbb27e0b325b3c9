// The prompt of a turn. A message is a role followed by texts and image indices.

const isText = (part) => typeof part === "string";

/** Splits `text` into lines. Rows of a text board, at up to two characters per cell, shrink to fit. */
function createLineNodes(text) {
  const isRow = (line) => /^(\S\S? )+\S\S?\n?$/.test(line);
  const createRow = (line) => createElement("span", { className: "board-row", style: `--characters: ${line.trimEnd().length}` }, line);
  return text.split(/(?<=\n)/).map((line) => (isRow(line) ? createRow(line) : line));
}

/** Moves the prompt's text into the image's position for a text-only run. */
function positionPromptText(parts, { run }) {
  (run.view === "text" ? parts["no-frame"] : parts.request).before(parts.words);
}

function showPrompt(parts, episode, step) {
  const { run, chunk, frames } = episode;
  const messages = episode.turnByStep[step]?.messages ?? [];
  const [, ...content] = messages.at(-1) ?? [];
  const seesBoard = run.view === "board";
  const isOmitted = !frames.length && run.view !== "text";
  setText(parts.caption, isOmitted ? "" : formatCaption(episode, step));
  drawImage(parts.frame, chunk, seesBoard ? frames[step] : content.findLast((part) => !isText(part)));
  parts["no-frame"].hidden = !isOmitted;
  parts.prompt.replaceChildren(...createLineNodes(content.filter(isText).join("")));
  parts.words.hidden = !messages.length;

  parts.unseen.hidden = seesBoard || !frames.length;
  parts.unseen.firstElementChild.textContent = `The whole board${run.partial_view ? ", which was not in the prompt" : ", drawn for you"}`;
  drawImage(parts.board, chunk, parts.unseen.hidden ? undefined : frames[step]);

  // A long history has many images, so it is rendered only while it is expanded.
  const [summary, list] = parts.request.children;
  const renderMessages = () => {
    const shown = parts.request.open ? messages : [];
    list.replaceChildren(...shown.flatMap((message) => createMessageNodes(chunk, message)));
  };
  parts.request.hidden = !messages.length;
  summary.textContent = `The whole request: ${formatCount(messages.length, "message")}`;
  parts.request.ontoggle = renderMessages;
  renderMessages();
}

function createMessageNodes(chunk, [role, ...parts]) {
  const nodes = parts.map((part) => {
    if (isText(part)) return createElement("pre", {}, ...createLineNodes(part));
    const canvas = createElement("canvas", { role: "img", ariaLabel: "An image in the request" });
    drawImage(canvas, chunk, part);
    return canvas;
  });
  return [createElement("p", { className: "caption" }, role), ...nodes];
}
