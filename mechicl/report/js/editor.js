// Changing a picture, or all the pictures of one character: to a character that the page holds, or to a drawing.

let edited = null; // The position that the editor was opened on.
let alike = []; // The positions of its character, with its own first.
let ownTokens = null; // The editor's last change. Under it `alike` stays, even if both labels now have one character.
let padIsBlank = false;

const placesLike = (position) => [
  position,
  ...PICTURE_PLACES.filter(
    (each) => each !== position && classOf(state.tokens[each]) === classOf(state.tokens[position]),
  ),
];
const editedPlaces = () => (byId("all-alike").checked ? alike : [edited]);

// Pictures that the episode does not show yet come first, so that the query is no exact repeat.
function withClass(number, places) {
  const images = imagesOfClass.get(number);
  const start = images.indexOf(state.tokens[places[0]]) + 1;
  const inTurn = [...images.slice(start), ...images.slice(0, start)];
  const ordered = inTurn.sort((a, b) => state.tokens.includes(a) - state.tokens.includes(b));
  const tokens = [...state.tokens];
  places.forEach((position, index) => (tokens[position] = ordered[index % ordered.length]));
  return { tokens };
}

function withDrawing(text, places, { tokens, drawings }) {
  const kept = tokens.filter((token, position) => isDrawn(token) && !places.includes(position)).map(drawingOf);
  const free = range(POSITIONS).find((drawing) => !kept.includes(drawing));
  return {
    tokens: tokens.map((token, position) =>
      places.includes(position) ? drawnToken(free, places.indexOf(position)) : token,
    ),
    drawings: range(POSITIONS).map((drawing) => (drawing === free ? text : drawings[drawing])),
  };
}

function edit(changes) {
  ownTokens = changes.tokens;
  change(changes);
}

function openEditor(position, { blank = false } = {}) {
  edited = position;
  ownTokens = null;
  padIsBlank = blank;
  byId("editor").hidden = false;
  byId("editor-title").textContent = `Change ${placeName(position)}`;
  show(state);
  byId("editor-title").focus({ preventScroll: true });
  // On a phone the editor is taller than the screen, and the pad and its verdict matter most.
  for (const id of ["editor", "about-drawing", "pad"]) byId(id).scrollIntoView({ block: "nearest" });
}

function closeEditor() {
  byId("editor").hidden = true;
  edited = null;
}

function fillGallery() {
  // Both the first held-out class and the commonest in training lie next to the boundary between them.
  const place = (number) => Math.abs(number - TRAINED_CLASSES);
  for (const number of [...imagesOfClass.keys()].sort((a, b) => place(a) - place(b))) {
    const radio = element("input", { type: "radio", name: "character", value: number });
    radio.onchange = () => edit(withClass(number, editedPlaces()));
    radio.setAttribute("aria-label", className(number));
    const image = pictureOf(imagesOfClass.get(number)[0]);
    const trained = number < TRAINED_CLASSES;
    const rank = trained ? [element("span", { ariaHidden: "true" }, counted(TRAINED_CLASSES - number))] : [];
    byId(trained ? "from-training" : "held-out").append(
      element("label", { title: className(number) }, radio, image, ...rank),
    );
  }
}

function setUpEditor() {
  fillGallery();
  const setStrokes = setUpPad((strokes) => {
    padIsBlank = false;
    edit(withDrawing(textOfStrokes(strokes), editedPlaces(), state));
  });

  function finish() {
    const button = byId("tokens").children[edited].querySelector("button");
    closeEditor();
    show(state);
    button.focus();
  }

  byId("clear").onclick = () => {
    padIsBlank = true;
    setStrokes([]);
  };
  byId("other-hand").onclick = () => edit(withClass(classOf(state.tokens[edited]), editedPlaces()));
  byId("all-alike").onchange = () => show(state);
  byId("done").onclick = finish;
  byId("editor").onkeydown = (event) => {
    if (event.key === "Escape") finish();
  };

  views.push(({ tokens }) => {
    if (edited !== null && tokens !== ownTokens) alike = placesLike(edited);
    const places = edited === null ? [] : editedPlaces();
    [...byId("tokens").children].forEach((cell, position) =>
      cell.classList.toggle("edited", places.includes(position)),
    );
    if (edited === null) return;
    const token = tokens[edited];
    setStrokes(isDrawn(token) && !padIsBlank ? strokesOfText(state.drawings[drawingOf(token)]) : []);
    byId("other-hand").disabled = isDrawn(token);
    for (const radio of document.getElementsByName("character")) radio.checked = Number(radio.value) === classOf(token);
  });
}
