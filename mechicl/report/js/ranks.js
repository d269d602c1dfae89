// The two labels' ranks. Each has a slider, a box for an exact rank, and the picture that it stood for in training.

function nearestStop(rank) {
  const distances = data.stops.map((stop) => Math.abs(Math.log(stop / rank)));
  return distances.indexOf(Math.min(...distances));
}

// The other label comes along as a neighbour, or stays. If its rank is taken, it steps aside.
function withRank(which, rank) {
  const labels = labelsOf(state.tokens);
  labels[which] = labelAt(rank);
  if (byId("together").checked || labels[0] === labels[1]) {
    const neighbour = data.stops.find((stop) => stop > rank) ?? data.stops.at(-2);
    labels[1 - which] = labelAt(neighbour);
  }
  return { tokens: relabelled(state.tokens, labels) };
}

const pictureFromTraining = (label) => (isTrained(label) ? imagesOfClass.get(ownerOf(label))?.at(-1) : undefined);

function setUpRank(which) {
  const row = byId("rank-row").content.firstElementChild.cloneNode(true);
  const [slider, box] = row.querySelectorAll("input");
  const button = row.querySelector("button");
  slider.max = data.stops.length - 1;
  slider.oninput = () => preview(withRank(which, data.stops[slider.value]));
  slider.onchange = record;
  box.max = data.trainedLabels;
  box.onchange = () => {
    if (box.reportValidity()) change(withRank(which, box.valueAsNumber));
  };
  button.onclick = () => {
    const picture = pictureFromTraining(labelsOf(state.tokens)[which]);
    change({ tokens: [...state.tokens.slice(0, QUERY), picture] });
  };
  byId("ranks").append(row);

  views.push(({ tokens }) => {
    const label = labelsOf(tokens)[which];
    const picture = pictureFromTraining(label);
    const name = { right: "The right label", other: "The other label", shown: "Label" }[standingOf(label, tokens)];
    row.querySelector("legend").textContent = `${name}: ${label}${isTrained(label) ? "" : ", never trained"}`;
    slider.value = isTrained(label) ? nearestStop(rankOf(label)) : slider.max;
    slider.setAttribute("aria-valuetext", rankName(label));
    box.value = isTrained(label) ? rankOf(label) : "";
    button.hidden = picture === undefined;
    if (picture !== undefined) button.firstElementChild.replaceWith(pictureOf(picture));
  });
}

function setUpRanks() {
  setUpRank(0);
  setUpRank(1);
  byId("untrained").onclick = () => change({ tokens: relabelled(state.tokens, [LABELS - 1, LABELS - 2]) });
  byId("swap").onclick = () => change({ tokens: COUNTERFACTUALS["swap-labels"].of(state.tokens) });
}
