// Labels and images have the tokens that they have in Python. A drawn picture's token is the page's own: it names
// one of an episode's `drawings`, and a copy of that.

const COPIES = 256;
const TRAINED_CLASSES = data.trainedLabels / data.labelsPerClass;

const galleryRows = new Map(data.gallery.tokens.map((token, row) => [token, row]));
const imagesOfClass = new Map(data.gallery.classes.map((each) => [each, []]));
data.gallery.classes.forEach((each, row) => imagesOfClass.get(each).push(data.gallery.tokens[row]));

const isLabel = (token) => Number.isInteger(token) && token >= 0 && token < LABELS;
const isTrained = (label) => label < data.trainedLabels;
const rankOf = (label) => data.trainedLabels - label;
const labelAt = (rank) => data.trainedLabels - rank;
const ownerOf = (label) => Math.floor(label / data.labelsPerClass);

const isDrawn = (token) => token >= data.firstDrawn;
const drawingOf = (token) => Math.floor((token - data.firstDrawn) / COPIES);
const drawnToken = (drawing, copy) => data.firstDrawn + drawing * COPIES + copy;
const isPicture = (token, drawings) =>
  galleryRows.has(token) || (Number.isInteger(token) && !!drawings[drawingOf(token)]);

// Each drawing is a class of its own, with a negative number.
const classOf = (token) => (isDrawn(token) ? -1 - drawingOf(token) : data.gallery.classes[galleryRows.get(token)]);
const isFromTraining = (token) => !isDrawn(token) && classOf(token) < TRAINED_CLASSES;

const copyOf = (token) => (token - data.firstDrawn) % COPIES;
const strokesOf = (token, drawings) => redrawn(strokesOfText(drawings[drawingOf(token)]), copyOf(token));

const MOST_ENCODED = 1000;
const encoded = new Map();

function embeddingOf(token, drawings) {
  if (isLabel(token)) return rowOf(data.transformer.labels, token);
  if (!isDrawn(token)) return rowOf(data.gallery.embeddings, galleryRows.get(token));
  const key = `${copyOf(token)} ${drawings[drawingOf(token)]}`;
  if (encoded.size >= MOST_ENCODED) encoded.clear();
  if (!encoded.has(key)) encoded.set(key, encode(inked(strokesOf(token, drawings))));
  return encoded.get(key);
}

// Throws unless these are an episode of labels and pictures that the page holds.
function checkTokens(tokens, drawings) {
  if (tokens.length !== POSITIONS)
    throw new RangeError(`An episode has ${POSITIONS} tokens, and not ${tokens.length}.`);
  tokens.forEach((token, position) => {
    if (position % 2 === 1 && !isLabel(token)) {
      throw new RangeError(`Token ${token} is no label: this model has labels 0 to ${LABELS - 1}.`);
    }
    if (position % 2 === 0 && !isPicture(token, drawings)) {
      throw new RangeError(`Token ${token} is not one of the pictures that this page holds.`);
    }
  });
}

// The context's labels, in the order of their first showing.
const labelsOf = (tokens) => [...new Set(LABEL_PLACES.map((position) => tokens[position]))];

function relabelled(tokens, labels) {
  const old = labelsOf(tokens);
  return tokens.map((token, position) => (position % 2 ? labels[old.indexOf(token)] : token));
}

// The label that the context gives to the query's class, or undefined if it gives none, or more than one.
function rightLabel(tokens) {
  const places = LABEL_PLACES.filter((position) => classOf(tokens[position - 1]) === classOf(tokens[QUERY]));
  const labels = new Set(places.map((position) => tokens[position]));
  return labels.size === 1 ? tokens[places[0]] : undefined;
}
