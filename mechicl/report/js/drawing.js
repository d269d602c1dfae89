// Whether the model takes a drawn query's label from the context. Swapping the labels is the control: an answer that
// was copied has to change with them.

// The program stands for the whole model, and its reason counts only where it gives the model's answer.
function isByMemory(result) {
  if (!data.program || isAltered(state)) return false;
  const found = runProgram(result);
  const [own, other] = found.terms[0].label === result.answer ? found.terms : [...found.terms].reverse();
  return programAnswer(found) === result.answer && own.memory > other.memory && own.match < other.match;
}

function drawingMoral(runs) {
  const outcomes = runs.map(outcomeOf);
  if (outcomes.every((each) => each === "right")) {
    return "The model never saw this drawing, and yet it is right under either label: its answer follows the context.";
  }
  if (outcomes.every((each) => each === "right" || each === "failure")) {
    return "Its preference follows the context, but its answer does not always: that is a selection failure.";
  }
  const misled = runs[outcomes.indexOf("other")];
  const reason =
    misled && isByMemory(misled)
      ? ` By the program, memory misleads it: the drawing resembles the character that label ${misled.answer} stood for in training.`
      : "";
  return `So here its answer does not follow the context.${reason} Try another shape.`;
}

function drawingVerdict(result) {
  if (!isDrawn(state.tokens[QUERY]) || rightLabel(state.tokens) === undefined) {
    return { happened: "To test a drawing, use it for the query and for the pictures of one label.", moral: "" };
  }
  const swapped = run({ ...state, tokens: COUNTERFACTUALS["swap-labels"].of(state.tokens) });
  return {
    happened: `It answers ${answerPhrase(result)}. With the two labels swapped, it answers ${answerPhrase(swapped)}.`,
    moral: drawingMoral([result, swapped]),
  };
}

// It follows the pad in the page, so that its length cannot move the pad between two strokes.
function setUpDrawing() {
  views.push((result) => {
    if (edited === null) return;
    const { happened, moral } = drawingVerdict(result);
    write(byId("drawing-happened"), happened);
    write(byId("drawing-moral"), moral);
  });
}
