// Starts the page, and gives scripts their view of it.

function start() {
  try {
    checkAgainstPyTorch();
  } catch (error) {
    byId("lab").remove();
    byId("lab-status").textContent =
      `This page cannot run the model rightly, so it offers no controls. ${error.message}`;
    return;
  }
  setUpAnswer();
  setUpEpisode();
  setUpAttention();
  setUpRanks();
  setUpTerms();
  setUpHeads();
  setUpCauses();
  setUpPatch();
  setUpEditor();
  setUpDrawing();
  setUpExperiments();
  byId("lab-status").hidden = true;
  byId("lab").hidden = false;
  setUpHistory();

  window.mechicl = {
    // The tokens that are shown.
    episode: () => [...state.tokens],

    // The query's logits, under the page's present switches and patch.
    logits(given = state.tokens) {
      const tokens = Array.from(given);
      checkTokens(tokens, state.drawings);
      insist(!state.patch || labelsOf(tokens).length === 2, "A patch needs an episode with two different labels.");
      return Array.from(run({ ...state, tokens }).logits);
    },

    // The program's terms for each label of the episode, and the logit of the outside. A model without ICL has none.
    terms: () => data.program && runProgram(run(state)),

    // A drawn picture's rows, with 1 for white, as `model.tokenize` takes them in Python.
    pixels(token) {
      insist(isDrawn(token) && isPicture(token, state.drawings), `Token ${token} is not a drawing.`);
      const pixels = inked(strokesOf(token, state.drawings));
      return range(PAD).map((row) => Array.from(rowOf(pixels, row, PAD)));
    },
  };
}

start();
