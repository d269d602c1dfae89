// The program's terms for the episode that is shown, and whether its answer is the model's.

// A term's zero is arbitrary, so match and memory show how far each label is ahead of the other.
const lead = (name) => (own, other) => (own[name] > other[name] ? `+${fixed(own[name] - other[name], 1)}` : "");

const TERM_CELLS = {
  match: lead("match"),
  memory: lead("memory"),
  attention: (own) => fixed(own.attention, 2),
  copy: (own) => fixed(own.copy, 1),
  logit: (own) => fixed(own.logit, 1),
};

// A label of the context, or null for the outside.
function programAnswer({ terms, outside }) {
  const best = terms.reduce((first, second) => (second.logit > first.logit ? second : first));
  return best.logit >= outside ? best.label : null;
}

function aboutTheProgram({ tokens, answer }, found) {
  const predicted = programAnswer(found);
  const said = `The program answers ${predicted === null ? "outside" : `label ${predicted}`}`;
  if (isAltered(state)) return `${said}. It stands for the whole model, so no switch or patch moves it.`;
  const agrees = predicted === (labelsOf(tokens).includes(answer) ? answer : null);
  return agrees ? `${said}, as the model does.` : `${said}, but the model does not.`;
}

function drawTerms(result) {
  const found = runProgram(result);
  const [first, second] = found.terms;
  const fill = (row, texts) => texts.forEach((text, index) => (byId(row).children[index + 1].textContent = text));
  const heading = ({ label }) => `${label}\n(${standingOf(label, result.tokens)})`;
  fill("term-labels", found.terms.map(heading));
  for (const [name, cell] of Object.entries(TERM_CELLS))
    fill(`term-${name}`, [cell(first, second), cell(second, first)]);
  byId("term-outside").textContent = fixed(found.outside, 1);
  write(byId("about-program"), aboutTheProgram(result, found));
}

function setUpTerms() {
  if (data.program) views.push(drawTerms);
}
