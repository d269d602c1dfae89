// What the reader sees of a picture: the real one, their own drawing, or a stand-in where the page has no pixels.

const STAND_IN_GREY = "#5b6570";

function svgOf(strokes, colour) {
  const path = strokes.map((stroke) => `M${stroke[0]}L${stroke.join(" ")}`).join("");
  const pen = `fill="none" stroke="${colour}" stroke-width="${2 * PEN_RADIUS}" stroke-linecap="round" stroke-linejoin="round"`;
  const shapes = `<rect width="100%" height="100%" fill="white"/><path d="${path}" ${pen}/>`;
  const svg = `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 ${PAD} ${PAD}">${shapes}</svg>`;
  return `data:image/svg+xml,${encodeURIComponent(svg)}`;
}

// A zigzag, an arc and a dot on a grid of three by three, always the same for one class.
function standIn(number) {
  let seed = Math.imul(number + 1, 2654435761);
  function below(bound) {
    seed = Math.imul(seed ^ (seed >>> 15), 2246822519) + 1;
    return (seed >>> 8) % bound;
  }
  const free = range(9).map((cell) => [(PAD / 4) * (1 + (cell % 3)), (PAD / 4) * (1 + Math.floor(cell / 3))]);
  const take = () => free.splice(below(free.length), 1)[0];
  const zigzag = range(3 + below(2)).map(take);
  const [x, y] = take();
  const quarter = below(4);
  const angles = range(9 + 4 * below(3)).map((step) => (Math.PI / 8) * (4 * quarter + step));
  const arc = angles.map((angle) => [x + (PAD / 8) * Math.cos(angle), y + (PAD / 8) * Math.sin(angle)]);
  return [zigzag, arc, [take()]];
}

function sourceOf(token, drawings) {
  if (isDrawn(token)) return svgOf(strokesOf(token, drawings), "black");
  if (data.gallery.pictures) return `data:image/png;base64,${data.gallery.pictures[galleryRows.get(token)]}`;
  const number = classOf(token);
  return svgOf(redrawn(standIn(number), imagesOfClass.get(number).indexOf(token)), STAND_IN_GREY);
}
