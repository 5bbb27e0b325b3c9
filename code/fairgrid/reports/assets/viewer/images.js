// Reassembles images from the tiles that frames.py stores.

const tileImages = atlases.map(() => new Map());
const latestImage = new WeakMap(); // per canvas, so that a slow load never overwrites a later image

function loadTile(atlas, tile) {
  if (!tileImages[atlas].has(tile)) {
    const image = createElement("img", { src: `data:image/png;base64,${atlases[atlas].tiles[tile]}` });
    tileImages[atlas].set(tile, new Promise((resolve) => (image.onload = () => resolve(image))));
  }
  return tileImages[atlas].get(tile);
}

/** Draws the chunk's image at `imageIndex`, or hides the canvas if there is none. */
async function drawImage(canvas, chunk, imageIndex) {
  const image = chunk.images[imageIndex];
  latestImage.set(canvas, image);
  canvas.hidden = !image;
  canvas.ariaBusy = String(Boolean(image));
  if (!image) return;
  const [atlas, grid] = image;
  const tiles = await Promise.all(grid.flat().map((tile) => loadTile(atlas, tile)));
  if (latestImage.get(canvas) !== image) return;
  const [{ tileSize }, columns, context] = [atlases[atlas], grid[0].length, canvas.getContext("2d")];
  [canvas.width, canvas.height] = [columns * tileSize, grid.length * tileSize];
  canvas.classList.toggle("coarse", canvas.width < 200);
  tiles.forEach((tile, index) => context.drawImage(tile, (index % columns) * tileSize, Math.floor(index / columns) * tileSize));
  canvas.ariaBusy = "false";
}
