// The equations of mechicl/model/transformer.py, for one episode. An activation has a row for each position.

// Nearly all of a pass goes on this. It makes two outputs at a time, which share their reads of the input.
function linear(x, { weight, bias }) {
  const outputs = bias.length;
  const inputs = weight.length / outputs;
  const rows = x.length / inputs;
  const y = new Float32Array(rows * outputs);
  for (let row = 0; row < rows; row++) {
    const from = row * inputs;
    for (let first = 0; first < outputs; first += 2) {
      const second = Math.min(first + 1, outputs - 1);
      const firstStart = first * inputs;
      const secondStart = second * inputs;
      let firstTotal = bias[first];
      let secondTotal = bias[second];
      for (let input = 0; input < inputs; input++) {
        const value = x[from + input];
        firstTotal += value * weight[firstStart + input];
        secondTotal += value * weight[secondStart + input];
      }
      y[row * outputs + first] = firstTotal;
      y[row * outputs + second] = secondTotal;
    }
  }
  return y;
}

function added(x, y) {
  return x.map((value, index) => value + y[index]);
}

function layerNorm(x, { gain, bias }) {
  const y = new Float32Array(x.length);
  for (let start = 0; start < x.length; start += WIDTH) {
    let mean = 0;
    for (let index = 0; index < WIDTH; index++) mean += x[start + index] / WIDTH;
    let variance = 0;
    for (let index = 0; index < WIDTH; index++) variance += (x[start + index] - mean) ** 2 / WIDTH;
    const scale = Math.sqrt(variance + data.transformer.eps);
    for (let index = 0; index < WIDTH; index++) {
      y[start + index] = ((x[start + index] - mean) / scale) * gain[index] + bias[index];
    }
  }
  return y;
}

function gelu(x) {
  return x.map(
    (value) => 0.5 * value * (1 + Math.tanh(Math.sqrt(2 / Math.PI) * value * (1 + 0.044715 * value * value))),
  );
}

function softmax(scores) {
  const most = scores.reduce((best, each) => Math.max(best, each));
  const weights = scores.map((score) => Math.exp(score - most));
  const total = sum(weights);
  return weights.map((weight) => weight / total);
}

// Where one head looks from one position. Writing to it changes the pattern.
const attentionRow = (pattern, head, from) => rowOf(pattern, head * POSITIONS + from, POSITIONS);

function attentionScores(queries, keys) {
  const scores = new Float32Array(HEADS * POSITIONS * POSITIONS).fill(-Infinity);
  for (let head = 0; head < HEADS; head++) {
    for (let from = 0; from < POSITIONS; from++) {
      const row = attentionRow(scores, head, from);
      for (let to = 0; to <= from; to++) {
        let product = 0;
        for (let index = head * HEAD_WIDTH; index < (head + 1) * HEAD_WIDTH; index++) {
          product += queries[from * WIDTH + index] * keys[to * WIDTH + index];
        }
        row[to] = product / Math.sqrt(HEAD_WIDTH);
      }
    }
  }
  return scores;
}

function patternOf(scores) {
  const pattern = new Float32Array(scores.length);
  for (let row = 0; row < HEADS * POSITIONS; row++)
    pattern.set(softmax(rowOf(scores, row, POSITIONS)), row * POSITIONS);
  return pattern;
}

function mix(pattern, values) {
  const z = new Float32Array(values.length);
  for (let head = 0; head < HEADS; head++) {
    for (let from = 0; from < POSITIONS; from++) {
      const weights = attentionRow(pattern, head, from);
      for (let to = 0; to <= from; to++) {
        for (let index = head * HEAD_WIDTH; index < (head + 1) * HEAD_WIDTH; index++) {
          z[from * WIDTH + index] += weights[to] * values[to * WIDTH + index];
        }
      }
    }
  }
  return z;
}

// Each of `hooks` gets (site, layer, activation), and may write to the activation. The cache holds what they left.
function forward(embeddings, hooks) {
  const model = data.transformer;
  const cache = { stream: [], scores: [], pattern: [], z: [], mlp: [] };
  let x = new Float32Array(POSITIONS * WIDTH);
  embeddings.forEach((embedding, position) => rowOf(x, position).set(embedding));
  x = added(x, model.positions);
  for (const [layer, block] of model.blocks.entries()) {
    const hooked = (site, activation) => {
      for (const hook of hooks) hook(site, layer, activation);
      cache[site][layer] = activation;
      return activation;
    };
    x = hooked("stream", x);
    const normal = layerNorm(x, block.norm1);
    const scores = hooked("scores", attentionScores(linear(normal, block.query), linear(normal, block.key)));
    const pattern = hooked("pattern", patternOf(scores));
    const z = hooked("z", mix(pattern, linear(normal, block.value)));
    x = added(x, linear(z, block.output));
    if (block.mlpIn) {
      const neurons = gelu(linear(layerNorm(x, block.norm2), block.mlpIn));
      x = added(x, hooked("mlp", linear(neurons, block.mlpOut)));
    }
  }
  const last = rowOf(x, QUERY);
  return { logits: linear(layerNorm(last, model.finalNorm), model.unembed), last, cache };
}
