// The equations of mechicl/studies/program/equations.py, for one episode.

const distance = (a, b) => Math.hypot(...a.map((value, index) => value - b[index]));
const scaled = (vector, factor) => vector.map((value) => value * factor);
const mixture = (vectors, weights) => vectors.map((each, index) => scaled(each, weights[index])).reduce(added);
const meanOf = (vectors) => scaled(vectors.reduce(added), 1 / vectors.length);
const softNorm = (vector) => scaled(vector, 2 / Math.sqrt(1 + dot(vector, vector) / vector.length));

function logSumExp(numbers) {
  const most = Math.max(...numbers);
  return most + Math.log(sum(numbers.map((each) => Math.exp(each - most))));
}

function mapped(name, vector) {
  const weight = data.program.weights[`${name}.weight`];
  const bias = data.program.weights[`${name}.bias`] ?? new Float32Array(weight.length / vector.length);
  return linear(vector, { weight, bias });
}

function imageTerms(embedding) {
  const { key, weights } = data.program;
  const mean = sum(embedding) / WIDTH;
  const centred = embedding.map((value) => value - mean);
  const size = Math.sqrt(dot(centred, centred) / WIDTH + 1e-12);
  const all = mapped("image_map", Float32Array.of(...scaled(centred, 1 / size), Math.log(size)));
  const leakStart = all.length - 3 - weights["write.weight"].length / key;
  const [clarity, abstention, recall] = all.slice(-3);
  const form = all.slice(0, leakStart - key);
  const look = all.slice(leakStart - key, leakStart);
  return { form, look, leak: all.slice(leakStart, -3), clarity, abstention, recall };
}

function labelTerms(label) {
  const { table, key, numbers } = data.program;
  const row = rowOf(table, label, key + numbers.length);
  return { key: row.slice(0, key), ...Object.fromEntries(numbers.map((name, index) => [name, row[key + index]])) };
}

// Gives the terms of each of the context's labels, and the logit of the best label outside it.
function runProgram({ tokens, embeddings }) {
  const { recency, grouping, background, spread, contrast, direct, undecided } = data.program.weights;
  const images = PICTURE_PLACES.map((position) => imageTerms(embeddings[position]));
  const query = images.pop();
  const distances = images.map(({ form }) => distance(query.form, form));

  const looks = images.map((image) => image.look);
  const near = mixture(looks, softmax(scaled(distances, -1)));
  const look = softNorm(mixture([query.look, near, meanOf(looks)], [1, grouping[0], -background[0]]));

  const likeness = images.map(({ clarity }, pair) => recency[pair] + clarity - distances[pair]);
  const floor = Math.max(...likeness) + Math.log(1e-12);
  const labels = labelsOf(tokens).map((label) => {
    const own = labelTerms(label);
    const isOwn = (_, pair) => tokens[2 * pair + 1] === label;
    const meanForm = meanOf(images.filter(isOwn).map(({ form }) => form));
    const alike = logSumExp([...likeness.filter(isOwn), floor]) - contrast[0] * logSumExp(likeness);
    const rawMatch = alike - spread[0] * distance(query.form, meanForm);
    const match = own.match_weight * rawMatch;
    const memory = own.memory_weight * dot(look, own.key);
    return { ...own, label, rawMatch, match, memory, score: match + memory + own.salience };
  });
  const attention = softmax([...labels.map(({ score }) => score), query.abstention]);
  const abstains = attention.pop();

  const written = labels.map(({ key }) => mapped("write", key));
  const blend = softNorm(added(mixture(written, attention), query.leak));
  const terms = labels.map((own, index) => {
    const copy = own.copy_strength * attention[index];
    const rest = own.prior + dot(blend, mapped("read", own.key)) + dot(direct, [own.score, own.rawMatch]);
    const { label, match, memory } = own;
    return { label, match, memory, attention: attention[index], copy, logit: copy + rest };
  });

  const split = 2 * (sum(attention) ** 2 - dot(attention, attention));
  const rivalry = sum(labels.map((own, index) => attention[index] * own.rivalry));
  const crowding = sum(labels.map((own) => own.crowding)) / labels.length;
  const rivals = logSumExp(mapped("rivals", blend));
  return { terms, outside: rivals + query.recall + rivalry + crowding + dot(undecided, [abstains, split]) };
}
