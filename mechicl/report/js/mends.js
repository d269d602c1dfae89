// The two interventions of mechicl/studies/failure/interventions.py. Neither is told the right label.

const MENDS = ["lookup", "lengths"];
const INDUCTION_HEADS = data.heads.filter((head) => "induction" in head.roles);

// The induction heads' mean attention to a label, each weighted by its strength. Without any, all heads count.
function attentionToLabel({ tokens, cache }, label) {
  const heads = INDUCTION_HEADS.length ? INDUCTION_HEADS : data.heads.map((head) => ({ ...head, strength: 1 }));
  const strengths = heads.map((head) => head.strength);
  const rows = heads.map((head) => attentionRow(cache.pattern[head.layer], head.index, QUERY));
  const shares = rows.map((row) => sum(row.filter((_, position) => tokens[position] === label)));
  return dot(strengths, shares) / sum(strengths);
}

function favouredLabel(result) {
  const [first, second] = labelsOf(result.tokens);
  return attentionToLabel(result, second) > attentionToLabel(result, first) ? second : first;
}

// From the first layer with an induction head on, the query attends only to the label that it favoured in `unmended`.
function deciding(unmended) {
  const favoured = favouredLabel(unmended);
  const elsewhere = range(POSITIONS).filter((position) => unmended.tokens[position] !== favoured);
  return (site, layer, scores) => {
    if (site !== "scores" || layer < (INDUCTION_HEADS[0]?.layer ?? 0)) return;
    for (const head of range(HEADS)) {
      for (const to of elsewhere) attentionRow(scores, head, QUERY)[to] = -Infinity;
    }
  };
}

// The output weights with the final LayerNorm folded in, less their mean over the trained labels.
function foldedOutputWeights() {
  const { unembed, finalNorm } = data.transformer;
  const weights = new Float32Array(unembed.weight.length);
  const usual = new Float64Array(WIDTH);
  for (let label = 0; label < LABELS; label++) {
    const row = rowOf(unembed.weight, label).map((value, index) => value * finalNorm.gain[index]);
    const mean = sum(row) / WIDTH;
    for (let index = 0; index < WIDTH; index++) {
      weights[label * WIDTH + index] = row[index] - mean;
      if (isTrained(label)) usual[index] += (row[index] - mean) / data.trainedLabels;
    }
  }
  return weights.map((value, index) => value - usual[index % WIDTH]);
}

// A length is in logits: it is what a perfect copy would bring the label. `even` has the trained labels' mean for all.
function measureOutputWeights() {
  const weights = foldedOutputWeights();
  const lengths = range(LABELS).map((label) => Math.sqrt(WIDTH * dot(rowOf(weights, label), rowOf(weights, label))));
  const usual = sum(lengths.slice(0, data.trainedLabels)) / data.trainedLabels;
  const weight = weights.map((value, index) => (value * usual) / (lengths[Math.floor(index / WIDTH)] || 1));
  const { unembed, finalNorm } = data.transformer;
  const biases = linear(finalNorm.bias, unembed);
  const level = sum(biases.subarray(0, data.trainedLabels)) / data.trainedLabels;
  const bias = biases.map((value) => value - level);
  return { lengths, usual, even: { weight, bias } };
}

const OUTPUT = measureOutputWeights();

function logitsAtOneLength(stream) {
  const plain = { gain: new Float32Array(WIDTH).fill(1), bias: new Float32Array(WIDTH) };
  return linear(layerNorm(stream, plain), OUTPUT.even);
}
