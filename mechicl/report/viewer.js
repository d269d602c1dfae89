"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const episodeMenu = document.getElementById("episode");
const headMenu = document.getElementById("head");
const POSITIONS = 2 * data.episodes[0].labels.length - 1;
const QUERY = POSITIONS - 1;
let from = QUERY;

// Content only ever enters the page as text or as nodes, never as markup.
function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

const fixed = (number, digits) => Number(number.toFixed(digits)).toFixed(digits); // Never "-0.0".

// Each head's pattern is stored as its lower triangle, a byte a weight.
function attention(episode, head) {
  const start = (head * POSITIONS * (POSITIONS + 1)) / 2 + (from * (from + 1)) / 2;
  const row = atob(episode.attention).slice(start, start + from + 1);
  return Array.from({ length: POSITIONS }, (_, key) => (key <= from ? row.charCodeAt(key) / 255 : 0));
}

function face(episode, position) {
  const slot = position >> 1;
  if (position % 2) return [`label\n${episode.labels[slot]}`];
  const alt = position === QUERY ? "the query" : `a picture of ${episode.matches[slot] ? "the query's" : "the other"} class`;
  const notes = [...(position === QUERY ? ["query"] : []), ...(data.standIns ? ["stand-in"] : [])];
  return [element("img", { src: episode.pictures[slot], alt }), notes.join("\n")];
}

function drawTokens(episode, head) {
  const buttons = attention(episode, head).map((weight, position) => {
    const bar = element("span", { className: "bar" });
    bar.style.height = `${100 * weight}%`;
    const button = element(
      "button",
      { className: episode.matches[position >> 1] ? "match" : "" },
      element("span", { className: "mark" }, position === from ? "from" : ""),
      element("span", { className: "track" }, bar),
      element("span", { className: "weight" }, fixed(weight, 2)),
      element("span", { className: "face" }, ...face(episode, position)),
    );
    button.setAttribute("aria-pressed", position === from);
    button.onclick = () => {
      from = position;
      remember("replaceState");
      document.getElementById("tokens").children[position].focus();
    };
    return button;
  });
  document.getElementById("tokens").replaceChildren(...buttons);
}

function standing(episode, label) {
  if (label === episode.labels.at(-1)) return "right";
  return episode.labels.includes(label) ? "wrong" : "outside";
}

const STANDINGS = { right: "right", wrong: "the other label", outside: "outside the context" };

function outcome(episode) {
  const [answer, right] = [episode.predictions[0].label, episode.labels.at(-1)];
  const said = `The model answered ${answer}; the right label is ${right}.`;
  if (answer === right) return `${said} It is right.`;
  if (episode.labels.includes(answer)) return `${said} It chose the other label of the context.`;
  const ahead = episode.predictions.find((each) => episode.labels.includes(each.label)).label;
  const two = `Of the two labels there it prefers ${ahead === right ? "the right one, so this is the selection failure" : "the wrong one"}.`;
  return `${said} Its answer is outside: label ${answer} is nowhere in the context. ${two}`;
}

function drawPredictions(episode, head) {
  const row = (tag, cells, className = "") => element("tr", { className }, ...cells.map((cell) => element(tag, {}, cell)));
  const rows = episode.predictions.map((each) => {
    const keenest = each.heads.indexOf(Math.max(...each.heads));
    const cells = [
      `${each.label} (${STANDINGS[standing(episode, each.label)]})`,
      fixed(each.probability, 2),
      ...[each.logit, each.heads[head]].map((logit) => fixed(logit, 1)),
      `${data.heads[keenest]}: ${fixed(each.heads[keenest], 1)}`,
      each.rank?.toLocaleString("en") ?? "never trained",
    ];
    return row("td", cells, standing(episode, each.label));
  });
  const columns = ["label", "probability", "logit", `head ${data.heads[head]} alone`, "the head that adds most", "label's rank"];
  document.getElementById("predictions").replaceChildren(row("th", columns), ...rows);
}

function draw() {
  const episode = data.episodes[episodeMenu.selectedIndex];
  document.getElementById("outcome").textContent = outcome(episode);
  drawTokens(episode, headMenu.selectedIndex);
  drawPredictions(episode, headMenu.selectedIndex);
}

// The history holds what is shown, so that Back, Forward and Reload all return to it.
function remember(how) {
  history[how]({ episode: episodeMenu.selectedIndex, head: headMenu.selectedIndex, from }, "");
  draw();
}

function recall() {
  // A link within the page makes an entry with no state, which keeps what is shown.
  const state = history.state;
  if (state && state.episode < data.episodes.length && state.head < data.heads.length && state.from < POSITIONS) {
    [episodeMenu.selectedIndex, headMenu.selectedIndex, from] = [state.episode, state.head, state.from];
  }
  remember("replaceState");
}

data.episodes.forEach((episode, index) => {
  const kind = { right: "right", wrong: "wrong label", outside: "answer outside" }[standing(episode, episode.predictions[0].label)];
  const name = episode.example ? "An example of the failure" : `#${index + 1}`;
  episodeMenu.add(new Option(`${name}, labels ${episode.band}: ${kind}`, index, false, Boolean(episode.example)));
});
const headName = (head) => (head in data.induction ? `${head} (induction, strength ${data.induction[head].toFixed(2)})` : head);
data.heads.forEach((head) => headMenu.add(new Option(headName(head), head)));
headMenu.value = Object.keys(data.induction)[0] ?? data.heads[0];
episodeMenu.onchange = () => remember("pushState");
headMenu.onchange = () => remember("replaceState");
document.querySelectorAll("body > .wide").forEach((each) => (each.scrollLeft = (each.scrollWidth - each.clientWidth) / 2));
window.onpopstate = window.onpageshow = recall;
recall();
