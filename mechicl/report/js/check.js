// Before it offers any control, the page repeats a few of PyTorch's results.

const LOGIT_TOLERANCE = 0.05;
const EMBEDDING_TOLERANCE = 0.001; // As a share of the embedding's largest value.

const largest = (numbers) => Math.max(...numbers.map(Math.abs));

function checkProgram() {
  for (const [index, { tokens }] of data.expected.episodes.entries()) {
    const { terms, outside } = runProgram(run({ tokens }));
    const [first, theirs] = data.program.expected[index];
    const error = largest([terms[0].logit - first, outside - theirs]);
    if (!(error <= LOGIT_TOLERANCE)) throw new Error("Its program's logits here are not PyTorch's.");
  }
}

// Throws if it cannot. The comparisons are written so that NaN fails them.
function checkAgainstPyTorch() {
  for (const { tokens, labels, logits } of data.expected.episodes) {
    const ours = run({ tokens }).logits;
    const error = largest(labels.map((label, index) => ours[label] - logits[index]));
    if (!(error <= LOGIT_TOLERANCE)) throw new Error(`Its logits here are ${error.toFixed(2)} away from PyTorch's.`);
  }
  if (data.program) checkProgram();
  const { picture, embedding } = data.expected;
  const error = largest(encode(picture).map((value, index) => value - embedding[index]));
  if (!(error <= EMBEDDING_TOLERANCE * largest(embedding))) {
    throw new Error("Its embedding of a picture here is not PyTorch's.");
  }
}
