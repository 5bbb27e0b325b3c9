// DOM helpers. Logged text is inserted only as text nodes.

const $ = (id) => document.getElementById(id);

function createElement(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

/** Shows `text` in `node`, or hides the node if there is none. */
function setText(node, text) {
  node.textContent = text || "";
  node.hidden = !text;
}

const clamp = (value, min, max) => Math.min(Math.max(value, min), max);
