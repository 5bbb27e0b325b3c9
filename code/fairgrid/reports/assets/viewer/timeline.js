// An episode's value over time, with a cursor at the current step. Each step is one unit wide.

/** Draws the timeline with a width of `stepCount` steps, which side-by-side episodes share. */
function drawTimeline(svg, { rewards, values, regrets }, stepCount) {
  // The accumulated reward plus V*, which is constant until an action has positive regret.
  let total = 0;
  const optimalReturns = [values?.[0] ?? 0, ...rewards.map((reward, step) => (total += reward) + (values?.[step + 1] ?? 0))];
  const low = optimalReturns.reduce((a, b) => Math.min(a, b), 0);
  const high = optimalReturns.reduce((a, b) => Math.max(a, b), 0);
  const y = (value) => 92 - (84 * (value - low)) / (high - low || 1);
  const marks = (regrets ?? []).map((regret, step) => (regret ? `M${step} 102h.8v8h-.8z` : ""));
  svg.setAttribute("viewBox", `0 0 ${stepCount + 1} 110`);
  svg.querySelector(".course").setAttribute("d", "M" + optimalReturns.map((value, step) => `${step} ${y(value)}h1`).join("L"));
  svg.querySelector(".losses").setAttribute("d", marks.join(""));
}

function moveCursor(svg, step) {
  svg.querySelector(".cursor").setAttribute("d", `M${step} 0h1v110h-1z`);
}

function getStepAtPointer(svg, event) {
  const { left, width } = svg.getBoundingClientRect();
  return Math.floor(((event.clientX - left) / width) * svg.viewBox.baseVal.width);
}
