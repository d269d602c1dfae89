// The row of tokens. Each has a bar of attention above it, and a picture is a button that opens the editor.

const LEAST_FULL_BAR = 0.3; // Attention is mostly shared among several tokens, so on a scale of 1 its bars are slivers.

function pictureFace(position) {
  const button = element("button", { className: "face" });
  button.onclick = () => openEditor(position);
  return button;
}

function drawPicture(face, position) {
  const token = state.tokens[position];
  face.setAttribute("aria-label", `Change ${placeName(position)}: ${className(classOf(token))}`);
  const notes = [position === QUERY && "query", !data.gallery.pictures && !isDrawn(token) && "stand-in"];
  face.replaceChildren(pictureOf(token), element("span", {}, notes.filter(Boolean).join("\n")));
}

function drawLabel(face, position) {
  const label = state.tokens[position];
  const rank = isTrained(label) ? `rank\n${counted(rankOf(label))}` : "never\ntrained";
  face.replaceChildren("label", element("strong", {}, label), element("span", {}, rank));
}

function placeName(position) {
  if (position === QUERY) return "the query";
  const pair = Math.floor(position / 2) + 1;
  return position % 2 ? `the label of pair ${pair}` : `the picture of pair ${pair}`;
}

function drawEpisode(result) {
  const weights = shownAttention(result);
  const fullBar = Math.max(LEAST_FULL_BAR, ...weights);
  for (const [position, cell] of [...byId("tokens").children].entries()) {
    const [weight, track, face] = cell.children;
    const picture = state.tokens[position - (position % 2)];
    cell.classList.toggle("match", classOf(picture) === classOf(state.tokens[QUERY]));
    cell.classList.toggle("from", position === state.from);
    weight.textContent = position <= state.from ? fixed(weights[position], 2) : "";
    track.style.setProperty("--share", weights[position] / fullBar);
    (position % 2 ? drawLabel : drawPicture)(face, position);
  }
}

function withNewCharacters() {
  const heldOut = [...imagesOfClass.keys()].filter((each) => each >= TRAINED_CLASSES);
  const drawn = (items) => items.splice(Math.floor(Math.random() * items.length), 1)[0];
  const labels = labelsOf(state.tokens);
  const tokens = [...state.tokens];
  const asked = rightLabel(tokens) ?? labels[0];
  for (const label of labels) {
    const images = imagesOfClass.get(drawn(heldOut));
    const unused = [...images];
    const places = PICTURE_PLACES.filter((position) => (tokens[position + 1] ?? asked) === label);
    for (const position of places) tokens[position] = drawn(unused) ?? images[0];
  }
  return tokens;
}

function setUpEpisode() {
  const cells = range(POSITIONS).map((position) => {
    const face = position % 2 ? element("span", { className: "face" }) : pictureFace(position);
    return element("li", {}, element("span", { className: "weight" }), bar(0), face);
  });
  byId("tokens").append(...cells);
  byId("shuffle").onclick = () => change({ tokens: withNewCharacters() });
  byId("reset").onclick = () => change(START);
  views.push(drawEpisode);
}
