// A drawing is text, which fits in the address: strokes between hyphens, with two hex digits for each coordinate.
// The page inks it itself, and not on a canvas, so that a shared drawing has the same pixels in every browser.

const PAD = data.padSize;
const PEN_RADIUS = 2.6; // Omniglot's strokes are about 5 pixels wide.
const DRAWING = /^(?:[0-9a-f]{4})+(?:-(?:[0-9a-f]{4})+)*$/;

function textOfStrokes(strokes) {
  const hex = (coordinate) => coordinate.toString(16).padStart(2, "0");
  return strokes.map((stroke) => stroke.flat().map(hex).join("")).join("-");
}

function strokesOfText(text) {
  const point = (digits) => [parseInt(digits.slice(0, 2), 16), parseInt(digits.slice(2), 16)];
  return text.split("-").map((stroke) => stroke.match(/.{4}/g).map(point));
}

// Copy 0 is the drawing itself. The others are turned, stretched and moved a little, as if drawn again.
function redrawn(strokes, copy) {
  if (copy === 0) return strokes;
  // Multiples of an irrational number never repeat their fractions, so no two copies are alike.
  const wobble = (kind) => 2 * ((copy * Math.sqrt([2, 3, 5, 7, 11, 13][kind])) % 1) - 1;
  const centre = PAD / 2;
  const moved = ([x, y]) => [
    x + 0.08 * (wobble(0) * (x - centre) + wobble(1) * (y - centre)) + 2 * wobble(2),
    y + 0.08 * (wobble(3) * (x - centre) + wobble(4) * (y - centre)) + 2 * wobble(5),
  ];
  return strokes.map((stroke) => stroke.map(moved));
}

function inkSegment(pixels, [x0, y0], [x1, y1]) {
  const first = (a, b) => Math.max(0, Math.floor(Math.min(a, b) - PEN_RADIUS));
  const last = (a, b) => Math.min(PAD - 1, Math.ceil(Math.max(a, b) + PEN_RADIUS));
  const dx = x1 - x0;
  const dy = y1 - y0;
  for (let y = first(y0, y1); y <= last(y0, y1); y++) {
    for (let x = first(x0, x1); x <= last(x0, x1); x++) {
      const projected = ((x - x0) * dx + (y - y0) * dy) / (dx * dx + dy * dy || 1);
      const along = Math.min(1, Math.max(0, projected));
      if ((x - x0 - along * dx) ** 2 + (y - y0 - along * dy) ** 2 <= PEN_RADIUS ** 2) pixels[y * PAD + x] = 0;
    }
  }
}

// Black on white and one bit deep, as Omniglot's files are.
function inked(strokes) {
  const pixels = new Float32Array(PAD * PAD).fill(1);
  for (const stroke of strokes) {
    stroke.forEach((point, index) => inkSegment(pixels, stroke[Math.max(index - 1, 0)], point));
  }
  return pixels;
}
