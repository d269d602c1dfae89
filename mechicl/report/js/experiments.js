// The guided experiments. What they say of an episode comes from running it here, and their rates from experiments.py.
// A reason is given only for an effect that this model clearly showed.

// A star, so that one click shows a drawn character before the reader draws their own.
const FIRST_DRAWING = "34144650162a522a22503414";

const STAGES = ["after", "before", "mended"];

// Only the failures under other labels have a cause to undo, and only if the explanation found one.
const causeOf = (name) =>
  ["rarest", "commonest"].includes(name) && data.experiments[name].clear
    ? data.causes[data.experiments[name].after.ranks]
    : undefined;
const hasStage = (name, when) => name in data.experiments && (when !== "mended" || causeOf(name) !== undefined);

function stageState(name, when) {
  const { tokens, off } = data.experiments[name][when === "before" ? "before" : "after"];
  const mend = causeOf(name)?.mend;
  // One head may decide where the heads together do not.
  const look = mend === "lookup" && GROUPS.has("induction") ? "induction" : START.look;
  return { ...START, tokens, off, look, mends: when === "mended" ? [mend] : [], experiment: name };
}

function whatHappened(name) {
  const before = run(stageState(name, "before"));
  const after = run(stageState(name, "after"));
  const answers = `In the example that we chose, it answered ${answerPhrase(before)}. Then it answered ${answerPhrase(after)}.`;
  const cause = causeOf(name);
  return cause ? `${answers} ${CAUSES[cause.mend].sign(before, after)}` : answers;
}

function rateChange(name, measure) {
  const { before, after } = data.experiments[name];
  return `${percent(before.rates[measure].value)} before and ${percent(after.rates[measure].value)} after`;
}

const OVER_MANY = `Over ${counted(data.episodes)} such episodes`;

function headStory() {
  if (!data.experiments.head) {
    return {
      moral: "This model has no previous-token head to break: no head looks from a label to the picture before it.",
    };
  }
  const { after, clear, control } = data.experiments.head;
  const one = after.off.length === 1;
  const heads = new Intl.ListFormat("en").format(after.off);
  const others = one ? "another head of its layer" : "as many other heads of their layer";
  const compared = control === null ? "" : ` With ${others} off instead, it is at least ${percent(control)}.`;
  const morals = {
    needed: `With nothing from ${one ? heads : "these heads"} to tie each label to its picture, the model is worse at telling which label to copy.`,
    shared: `That harms the choice, but switching off ${others} harms it as much.`,
    spare: `These episodes show no clear harm from switching off ${heads}.`,
  };
  const isSpecific = control === null || after.rates.two_choice.value < control;
  return {
    did: `We switched off ${heads}, which ${one ? "looks" : "look"} from each label to the picture before it.`,
    saw: `${OVER_MANY}, it prefers the right label of the two in ${rateChange("head", "two_choice")}.${compared}`,
    moral: clear ? morals[isSpecific ? "needed" : "shared"] : morals.spare,
  };
}

const favour = (result) => percent(attentionToLabel(result, favouredLabel(result)));
const lengthOf = (label) => fixed(OUTPUT.lengths[label], 0);

// A cause's sign is the number by which the reader can see it in one episode.
const CAUSES = {
  lookup: {
    sign: (before, after) =>
      `Weighted by their strength, the heads that copy gave ${favour(before)} of their attention to one label before, ` +
      `and ${favour(after)} after.`,
    remedy: "Making the heads attend to one label alone",
    reason:
      "The heads do not decide between these labels. They copy too little of either, and a third label scores more.",
  },
  lengths: {
    sign: (_, { tokens, answer }) =>
      `The right label's output weights, which turn a copy into a score, have a length of ${lengthOf(rightLabel(tokens))}. ` +
      `The answer's have ${lengthOf(answer)}.`,
    remedy: "Giving all output weights one length",
    reason: "These labels are copied, but their output weights are short. So a label with longer ones outscores them.",
  },
};

function rankStory(name) {
  const { before, after, clear } = data.experiments[name];
  const did = `We kept an episode's pictures, and slid both labels from ranks ${before.ranks} to ranks ${after.ranks}.`;
  const saw = `${OVER_MANY}, selection failures are ${rateChange(name, "selection_failure")}.`;
  const cause = causeOf(name);
  const rise = after.rates.selection_failure.value - before.rates.selection_failure.value;
  if (!clear && rise >= data.leastEffect) {
    return { did, saw, moral: "Selection failures rise, but these episodes are too few to rule out chance." };
  }
  if (!clear)
    return { did, saw, moral: `These episodes show no clear rise in selection failures under the ${name} labels.` };
  if (!cause)
    return {
      did,
      saw,
      moral: `The ${name} labels make this model fail, but neither cause that we test explains most of it.`,
    };
  const { remedy, reason } = CAUSES[cause.mend];
  return {
    did,
    saw: `${saw} ${remedy} makes up for ${cause.closed < 1 ? percent(cause.closed) : "all"} of them.`,
    moral: reason,
  };
}

function memoryStory() {
  const { after, clear } = data.experiments.memory;
  const memory = after.rates.other_label.value;
  const context = after.rates.full.value;
  const often = memory > 0.5 ? "mostly" : "sometimes";
  return {
    did: `We showed two characters from training under their own labels, of ranks ${after.ranks}, and then swapped the labels.`,
    saw: `${OVER_MANY}, after the swap it follows the context in ${percent(context)}, and keeps the label from training in ${percent(memory)}.`,
    moral: clear
      ? `Memory ${often} overrules the context: the model gives the label that the character had in training.`
      : "These episodes show no clear case of memory overruling the context.",
  };
}

// While the editor is open, the verdict is beside the pad.
function drawingStory(result) {
  const did =
    "We made the query's character a drawing, with slightly bent copies of it in the context. Draw your own on the pad.";
  return edited === null ? { did, ...drawingVerdict(result) } : { did };
}

const STORIES = {
  head: headStory,
  rarest: () => rankStory("rarest"),
  commonest: () => rankStory("commonest"),
  memory: memoryStory,
};
const told = {};

function stageShown() {
  const name = state.experiment;
  const caseOf = ({ tokens, off, patch, mends }) => JSON.stringify([tokens, off, patch, mends]);
  return STAGES.find((when) => hasStage(name, when) && caseOf(stageState(name, when)) === caseOf(state));
}

// A story stays when the reader goes on by hand, so that the controls below it do not move.
function storyOf(result) {
  const name = state.experiment;
  if (name === null) return null;
  if (name === "draw") return drawingStory(result);
  told[name] ??= { ...STORIES[name](), happened: data.experiments[name] && whatHappened(name) };
  return told[name];
}

function drawExperiment(result) {
  const story = storyOf(result);
  const stage = stageShown();
  for (const button of byId("experiments").children) {
    button.setAttribute("aria-pressed", button.value === state.experiment);
  }
  for (const button of byId("stages").children) {
    button.setAttribute("aria-pressed", button.value === stage);
    button.hidden = !hasStage(state.experiment, button.value);
  }
  byId("stages").hidden = !data.experiments[state.experiment];
  byId("further").hidden = !causeOf(state.experiment);
  byId("story").classList.toggle("told", story !== null);
  byId("story").classList.toggle("past", state.experiment in data.experiments && !stage);
  for (const part of ["did", "happened", "saw", "moral"]) write(byId(part), story?.[part] ?? "");
}

function startExperiment(name) {
  closeEditor();
  if (name !== "draw") {
    change(data.experiments[name] ? stageState(name, "after") : { ...START, experiment: name });
    // The story comes first, and then as much of the episode as the screen has room for.
    for (const id of ["tokens", "story"]) byId(id).scrollIntoView({ block: "nearest" });
    return;
  }
  const matches = PICTURE_PLACES.filter((position) => classOf(START.tokens[position]) === classOf(START.tokens[QUERY]));
  change({ ...START, ...withDrawing(FIRST_DRAWING, matches.reverse(), START), experiment: name });
  byId("all-alike").checked = true;
  openEditor(QUERY, { blank: true });
}

function setUpExperiments() {
  for (const button of byId("experiments").children) button.onclick = () => startExperiment(button.value);
  for (const button of byId("stages").children) {
    button.onclick = () =>
      change({ ...stageState(state.experiment, button.value), look: state.look, from: state.from });
  }
  views.push(drawExperiment);
}
