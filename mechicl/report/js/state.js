// All that the reader has chosen, and how it is written in the address. A state is never changed, only replaced.

function clearestHead() {
  const merit = (head) => ("induction" in head.roles ? head.roles.induction * head.strength : 0);
  return data.heads.reduce((best, head) => (merit(head) > merit(best) ? head : best));
}

const START = {
  tokens: data.experiments.rarest.before.tokens,
  drawings: [],
  off: [],
  patch: null,
  mends: [],
  look: clearestHead().name, // Whose attention is shown,
  from: QUERY, // and from which position.
  experiment: null,
};

const isAltered = ({ off, patch, mends }) => off.length > 0 || patch !== null || mends.length > 0;

const EXPERIMENT_NAMES = ["head", "rarest", "commonest", "memory", "draw"];
const PATCH_FIELDS = ["site", "part", "at", "from"];

function addressOf(state) {
  const fields = new URLSearchParams({ tokens: state.tokens.join(".") });
  if (state.off.length) fields.set("off", state.off.join("."));
  if (state.patch) fields.set("patch", PATCH_FIELDS.map((field) => state.patch[field]).join("."));
  if (state.mends.length) fields.set("mends", state.mends.join("."));
  if (state.look !== START.look) fields.set("look", state.look);
  if (state.from !== START.from) fields.set("from", state.from);
  if (state.experiment) fields.set("experiment", state.experiment);
  for (const drawing of new Set(state.tokens.filter(isDrawn).map(drawingOf))) {
    fields.set(`drawing${drawing}`, state.drawings[drawing]);
  }
  return `#${fields}`;
}

function insist(condition, complaint) {
  if (!condition) throw new RangeError(complaint);
}

function patchOf(text) {
  const [site, part, at, from] = text.split(".");
  const known = Object.hasOwn(SITES, site) && Object.hasOwn(PLACES, at) && Object.hasOwn(COUNTERFACTUALS, from);
  insist(known && GROUPS.has(part) && (SITES[site].ofHeads || /^L\d+$/.test(part)), `There is no patch ${text}.`);
  return { site, part, at, from };
}

// Throws a RangeError if the address was cut short, or belongs to another model's page.
function stateOf(address) {
  const fields = new URLSearchParams(address.slice(1));
  if (!fields.has("tokens")) return START;
  const state = {
    tokens: fields
      .get("tokens")
      .split(".")
      .map((text) => (/^\d+$/.test(text) ? Number(text) : NaN)),
    drawings: range(POSITIONS).map((drawing) => fields.get(`drawing${drawing}`)),
    off: fields.get("off")?.split(".") ?? [],
    patch: fields.has("patch") ? patchOf(fields.get("patch")) : null,
    mends: fields.get("mends")?.split(".") ?? [],
    look: fields.get("look") ?? START.look,
    from: Number(fields.get("from") ?? START.from),
    experiment: fields.get("experiment"),
  };
  insist(
    state.drawings.every((text) => text === null || DRAWING.test(text)),
    "A drawing is damaged.",
  );
  checkTokens(state.tokens, state.drawings);
  insist(labelsOf(state.tokens).length === 2, "An episode here has two different labels.");
  const heads = data.heads.map((head) => head.name);
  for (const name of state.off) insist(heads.includes(name), `There is no head ${name}.`);
  for (const name of state.mends) insist(MENDS.includes(name), `There is no cause ${name}.`);
  insist(GROUPS.has(state.look), `There is no head ${state.look}.`);
  insist(range(POSITIONS).includes(state.from), `There is no position ${fields.get("from")}.`);
  insist([null, ...EXPERIMENT_NAMES].includes(state.experiment), `There is no experiment ${state.experiment}.`);
  return state;
}
