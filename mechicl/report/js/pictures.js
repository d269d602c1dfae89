// What the reader sees of a picture: the real one, their own drawing, or a stand-in where the page has no pixels.

// Inline, since hundreds of SVG images would take the browser a second.
function sketch(strokes, kind) {
  const svg = byId("sketch").content.firstElementChild.cloneNode(true);
  svg.classList.add(kind);
  svg.setAttribute("viewBox", `0 0 ${PAD} ${PAD}`);
  svg.setAttribute("stroke-width", 2 * PEN_RADIUS);
  svg.firstElementChild.setAttribute("d", strokes.map((stroke) => `M${stroke[0]}L${stroke.join(" ")}`).join(""));
  return svg;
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

// It has no text of its own, so the control that holds it must say what it is.
function pictureOf(token) {
  if (isDrawn(token)) return sketch(strokesOf(token, state.drawings), "drawn");
  const png = data.gallery.pictures?.[galleryRows.get(token)];
  if (png) return element("img", { className: "picture", src: `data:image/png;base64,${png}`, alt: "" });
  const number = classOf(token);
  return sketch(redrawn(standIn(number), imagesOfClass.get(number).indexOf(token)), "stand-in");
}
