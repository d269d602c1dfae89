// One patch: a part of the model takes the value that it has in a counterfactual episode.

const patchMenu = (field) => byId(`patch-${field}`);

function offerParts(site) {
  const menu = patchMenu("part");
  const { ofHeads } = SITES[site];
  if (menu.dataset.ofHeads === String(ofHeads)) return;
  const layer = `L${(GROUPS.get(menu.value) ?? [clearestHead()])[0].layer}`;
  menu.dataset.ofHeads = ofHeads;
  menu.replaceChildren(...groupOptions(ofHeads));
  menu.value = layer;
}

function chosenPatch() {
  offerParts(patchMenu("site").value);
  return Object.fromEntries(PATCH_FIELDS.map((field) => [field, patchMenu(field).value]));
}

function drawPatch(result) {
  const { patch } = state;
  byId("patch-on").checked = patch !== null;
  if (patch === null) return write(byId("about-patch"), "");
  offerParts(patch.site);
  for (const field of PATCH_FIELDS) patchMenu(field).value = patch[field];
  const plain = run({ ...state, patch: null });
  const [first, second] = labelsOf(result.tokens).sort((a, b) => plain.logits[b] - plain.logits[a]);
  const lead = ({ logits }) => fixed(logits[first] - logits[second], 1);
  write(
    byId("about-patch"),
    `The patch takes label ${first}'s lead over label ${second} from ${lead(plain)} to ${lead(result)} logits. ` +
      `The answer is label ${plain.answer} without it, label ${result.answer} with it, ` +
      `and label ${result.other.answer} in the counterfactual itself.`,
  );
}

function setUpPatch() {
  for (const [field, choices] of Object.entries({ site: SITES, at: PLACES, from: COUNTERFACTUALS })) {
    patchMenu(field).append(...Object.entries(choices).map(([key, { name }]) => new Option(name, key)));
  }
  offerParts("z");
  for (const field of PATCH_FIELDS) patchMenu(field).onchange = () => change({ patch: chosenPatch() });
  byId("patch-on").onchange = ({ target }) => change({ patch: target.checked ? chosenPatch() : null });
  views.push(drawPatch);
}
