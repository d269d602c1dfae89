// Running the model under its clamps, with heads switched off, with a patch, and with the causes of failure undone.

const ROLES = ["previous-token", "same-class", "induction"];

// The heads that one name stands for: a role, a layer such as L5, or one head such as L5H6.
const GROUPS = new Map([
  ...ROLES.map((role) => [role, data.heads.filter((head) => role in head.roles)]).filter(([, heads]) => heads.length),
  ...range(LAYERS).map((layer) => [`L${layer}`, data.heads.filter((head) => head.layer === layer)]),
  ...data.heads.map((head) => [head.name, [head]]),
]);

const PLACES = {
  query: { name: "the query", positions: [QUERY] },
  labels: { name: "the labels", positions: LABEL_PLACES },
  pictures: { name: "the context's pictures", positions: PICTURE_PLACES.slice(0, -1) },
  all: { name: "every token", positions: range(POSITIONS) },
};

const SITES = {
  z: { name: "the output of heads", ofHeads: true },
  pattern: { name: "the attention of heads", ofHeads: true },
  ...(data.transformer.blocks[0].mlpIn && { mlp: { name: "the output of an MLP", ofHeads: false } }),
  stream: { name: "the stream entering a layer", ofHeads: false },
};

function withImagesSwapped(tokens) {
  const [first, second] = labelsOf(tokens).map((label) => LABEL_PLACES.filter((place) => tokens[place] === label));
  const swapped = [...tokens];
  first.forEach((place, index) => (swapped[place - 1] = tokens[second[index % second.length] - 1]));
  second.forEach((place, index) => (swapped[place - 1] = tokens[first[index % first.length] - 1]));
  return swapped;
}

const underLabelsOf = (stage) => (tokens) => relabelled(tokens, labelsOf(stage.tokens));

const COUNTERFACTUALS = {
  "swap-labels": {
    name: "the two labels change places",
    of: (tokens) => relabelled(tokens, labelsOf(tokens).reverse()),
  },
  "swap-images": { name: "the pictures change places", of: withImagesSwapped },
  middle: { name: "the labels are of middle rank", of: underLabelsOf(data.experiments.rarest.before) },
  commonest: { name: "the labels are common", of: underLabelsOf(data.experiments.commonest.after) },
  rarest: { name: "the labels are rare", of: underLabelsOf(data.experiments.rarest.after) },
};

// As in mechicl/model/clamps.py. A position with nothing to match is left free.
function clamping(tokens) {
  const targets = {
    "previous-token": (from) => [Math.max(from - 1, 0)],
    match: (from) =>
      LABEL_PLACES.filter((to) => from % 2 === 0 && to < from && classOf(tokens[to - 1]) === classOf(tokens[from])),
  };
  return (site, layer, pattern) => {
    for (const clamp of data.transformer.clamps.filter((each) => site === "pattern" && each.layer === layer)) {
      for (const from of range(POSITIONS)) {
        const chosen = targets[clamp.kind](from);
        const ideal = range(POSITIONS).map((to) => chosen.includes(to) / chosen.length);
        if (chosen.length) attentionRow(pattern, clamp.head, from).set(ideal);
      }
    }
  };
}

// A hook that overwrites some heads' share of a site at some positions. `sources` has an activation for each layer.
function replacing(target, heads, positions, sources) {
  const share = (activation, head, position) =>
    target === "pattern"
      ? attentionRow(activation, head, position)
      : rowOf(activation, position * HEADS + head, HEAD_WIDTH);
  return (site, layer, activation) => {
    for (const head of heads.filter((each) => site === target && each.layer === layer)) {
      for (const position of positions) {
        share(activation, head.index, position).set(share(sources[layer], head.index, position));
      }
    }
  };
}

// With a patch, the result holds the counterfactual's own run as `other`. Heads that are off are off in both.
function runAfresh(tokens, drawings, off, patch, mends) {
  const hooks = [clamping(tokens)];
  const other = patch && run({ tokens: COUNTERFACTUALS[patch.from].of(tokens), drawings, off });
  if (patch) {
    hooks.push(replacing(patch.site, GROUPS.get(patch.part), PLACES[patch.at].positions, other.cache[patch.site]));
  }
  const silenced = data.heads.filter((head) => off.includes(head.name));
  hooks.push(replacing("z", silenced, range(POSITIONS), data.means));
  if (mends.includes("lookup")) hooks.push(deciding(run({ tokens, drawings, off, patch })));
  const embeddings = tokens.map((token) => embeddingOf(token, drawings));
  const { cache, ...output } = forward(embeddings, hooks);
  const logits = mends.includes("lengths") ? logitsAtOneLength(output.last) : output.logits;
  const answer = logits.reduce((best, logit, label) => (logit > logits[best] ? label : best), 0);
  return { tokens, embeddings, logits, cache, answer, other };
}

const MOST_RUNS = 32;
const runs = new Map();

// Several views may ask for one run, and many changes need no new one.
function run({ tokens, drawings = [], off = [], patch = null, mends = [] }) {
  const key = JSON.stringify([tokens, drawings, off, patch, mends]);
  if (runs.size >= MOST_RUNS) runs.clear();
  if (!runs.has(key)) runs.set(key, runAfresh(tokens, drawings, off, patch, mends));
  return runs.get(key);
}
