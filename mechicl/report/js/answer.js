// The model's answer, in words and as a table of the likeliest labels.

const LIKELIEST = 4;

// The one definition of a selection failure: the right label beats the other label, and yet the answer is outside.
function outcomeOf({ tokens, logits, answer }) {
  const labels = labelsOf(tokens);
  const right = rightLabel(tokens);
  const outside = !labels.includes(answer);
  if (right === undefined) return outside ? "unsettled-outside" : "unsettled";
  if (!outside) return answer === right ? "right" : "other";
  const other = labels.find((label) => label !== right);
  return logits[right] > logits[other] ? "failure" : "outside";
}

const OUTCOMES = {
  right: { tag: "Right", phrase: "which is right" },
  other: { tag: "Wrong label", phrase: "which is the context's other label" },
  failure: {
    tag: "Selection failure",
    phrase: "which is outside the context, though it prefers the right label of the two",
  },
  outside: {
    tag: "Wrong, and outside",
    phrase: "which is outside the context, and of the two it prefers the wrong label",
  },
  unsettled: { tag: "No right label", phrase: "which is in the context" },
  "unsettled-outside": { tag: "No right label", phrase: "which is outside the context" },
};

const answerPhrase = (result) => `${labelName(result.answer)}, ${OUTCOMES[outcomeOf(result)].phrase}`;
const isRemembered = ({ tokens, answer }) =>
  isFromTraining(tokens[QUERY]) && ownerOf(answer) === classOf(tokens[QUERY]);

function answerNotes(result) {
  const notes = [];
  if (rightLabel(result.tokens) === undefined) notes.push("The context does not give the query's character one label.");
  if (isRemembered(result)) notes.push("That was the query's own label in training.");
  if (state.off.length)
    notes.push(state.off.length === 1 ? `${state.off[0]} is off.` : `${state.off.length} heads are off.`);
  if (state.patch) notes.push("A patch is on.");
  if (state.mends.length) notes.push(state.mends.length === 1 ? "A cause is undone." : "Both causes are undone.");
  return notes;
}

function likeliest(logits) {
  const best = [];
  logits.forEach((logit, label) => {
    if (best.length === LIKELIEST && logit <= logits[best.at(-1)]) return;
    best.push(label);
    best.sort((a, b) => logits[b] - logits[a]).splice(LIKELIEST);
  });
  return best;
}

function standingOf(label, tokens) {
  const right = rightLabel(tokens);
  if (!labelsOf(tokens).includes(label)) return "outside";
  if (right === undefined) return "shown";
  return label === right ? "right" : "other";
}

function drawAnswer(result) {
  const { tokens, logits } = result;
  const outcome = outcomeOf(result);
  byId("outcome").dataset.outcome = outcome;
  write(byId("outcome-tag"), OUTCOMES[outcome].tag);
  write(byId("outcome-text"), [`It answers ${answerPhrase(result)}.`, ...answerNotes(result)].join(" "));

  const probabilities = softmax(logits);
  const mean = sum(logits.subarray(0, data.trainedLabels)) / data.trainedLabels;
  const outsiders = likeliest(logits.map((logit, label) => (tokens.includes(label) ? -Infinity : logit)));
  const labels = [...new Set([...labelsOf(tokens), ...outsiders])].sort((a, b) => logits[b] - logits[a]);
  const rows = labels.map((label) =>
    element(
      "tr",
      { className: standingOf(label, tokens) },
      element("td", {}, `${label} (${standingOf(label, tokens)})`),
      element("td", {}, isTrained(label) ? counted(rankOf(label)) : "none"),
      element("td", {}, fixed(state.mends.includes("lengths") ? OUTPUT.usual : OUTPUT.lengths[label], 0)),
      element("td", {}, fixed(logits[label] - mean, 1)),
      element("td", {}, fixed(probabilities[label], 2)),
    ),
  );
  byId("answers").replaceChildren(...rows);
}

function setUpAnswer() {
  views.push(drawAnswer);
}
