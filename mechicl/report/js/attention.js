// Whose attention the bars show, what such bars should look like, and how far these do.

const EXPECTED_BARS = {
  "previous-token": "From a label, a previous-token head has a tall bar on the picture just before it.",
  "same-class": "From the query, a same-class head has tall bars on the pictures of the query's character.",
  induction: "From the query, an induction head has tall bars on the right label, and short ones on the other.",
};

const FAINT_SCORE = 0.3;

const attentionOf = ({ cache }, head, from) => attentionRow(cache.pattern[head.layer], head.index, from);

function shownAttention(result) {
  const rows = GROUPS.get(state.look).map((head) => attentionOf(result, head, state.from));
  return range(POSITIONS).map((to) => sum(rows.map((row) => row[to])) / rows.length);
}

// The roles that all of these heads have.
const rolesOf = (heads) => ROLES.filter((role) => heads.every((head) => role in head.roles));

function aboutTheHeads(heads) {
  const roles = rolesOf(heads);
  const [head] = heads;
  const sentences = roles.map((role) => EXPECTED_BARS[role]);
  if (heads.length > 1) return [...sentences, `These bars are the mean of ${heads.length} heads.`];
  if (!roles.length) sentences.push(`${head.name} has none of the three roles.`);
  for (const role of roles) {
    sentences.push(
      `${head.name}'s ${role} score is ${fixed(head.roles[role], 2)}, where 0 is no preference and 1 is perfect.`,
    );
    if (head.roles[role] < FAINT_SCORE) sentences.push("That is faint, so one episode may not show it.");
  }
  if (roles.includes("induction")) {
    sentences.push(
      `Its strength is ${fixed(head.strength, 2)}: alone, it carries that share of the choice between the labels.`,
    );
  }
  return sentences;
}

function aboutTheseBars(weights, roles) {
  const { tokens, from } = state;
  const share = (places) => percent(sum(places.map((position) => weights[position])));
  if (from !== QUERY) return from ? [`Here ${share([from - 1])} goes to the token just before.`] : [];
  const right = rightLabel(tokens);
  if (right === undefined) return [];
  // Pictures for a same-class head, and otherwise labels.
  const back = roles.includes("same-class") && !roles.includes("induction") ? 1 : 0;
  const ours = LABEL_PLACES.filter((position) => tokens[position] === right).map((position) => position - back);
  const theirs = LABEL_PLACES.filter((position) => tokens[position] !== right).map((position) => position - back);
  const target = back ? "the right label's pictures" : "the right label";
  return [`Here ${share(ours)} goes to ${target}, and ${share(theirs)} to the other${back ? "'s" : ""}.`];
}

function drawAttention(result) {
  const heads = GROUPS.get(state.look);
  const sentences = [...aboutTheHeads(heads), ...aboutTheseBars(shownAttention(result), rolesOf(heads))];
  if (heads.every((head) => state.off.includes(head.name)))
    sentences.push("Nothing that it fetches is used, since it is off.");
  byId("look").value = state.look;
  byId("from").value = state.from;
  write(byId("about-attention"), sentences.join(" "));
}

// A previous-token head does its work at the labels, and the others at the query.
function looking(look) {
  return { look, from: rolesOf(GROUPS.get(look)).includes("previous-token") ? QUERY - 1 : QUERY };
}

function setUpAttention() {
  byId("look").append(...groupOptions(true));
  byId("from").append(...range(POSITIONS).map((position) => new Option(placeName(position), position)));
  byId("look").onchange = ({ target }) => change(looking(target.value));
  byId("from").onchange = ({ target }) => change({ from: Number(target.value) });
  views.push(drawAttention);
}
