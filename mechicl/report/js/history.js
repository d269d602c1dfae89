// One whole change makes one entry of the history. A slider on its way, or a key held down, makes none.

const views = []; // Each gets the result of the state's run, and brings its part of the page up to date.
let state = START;
let recorded = addressOf(START);
let keyIsDown = false;

function show(next) {
  state = next;
  const result = run(state);
  for (const view of views) view(result);
}

function record() {
  if (keyIsDown || addressOf(state) === recorded) return;
  recorded = addressOf(state);
  document.getElementById("bad-address").hidden = true;
  history.pushState(null, "", recorded);
}

function preview(changes) {
  show({ ...state, ...changes });
}

function change(changes) {
  preview(changes);
  record();
}

function recall() {
  const notice = document.getElementById("bad-address");
  let next = START;
  notice.hidden = true;
  try {
    next = stateOf(location.hash);
  } catch (error) {
    notice.textContent = `The case in this address does not fit this page, which shows its first episode. ${error.message}`;
    notice.hidden = false;
  }
  recorded = addressOf(next);
  show(next);
}

function release() {
  keyIsDown = false;
  record();
}

function setUpHistory() {
  addEventListener("keydown", (event) => (keyIsDown = /^(Arrow|Page)/.test(event.key) && !event.altKey), true);
  addEventListener("keyup", release);
  addEventListener("blur", release);
  // A key that opens a menu is never seen to come up.
  addEventListener("pointerdown", release, true);
  addEventListener("popstate", recall);
  // Back undoes a change, and should not also move the page.
  history.scrollRestoration = "manual";
  // A link within the page would replace the state in the address.
  for (const link of document.querySelectorAll("a[href^='#']")) {
    link.onclick = (event) => {
      event.preventDefault();
      const target = document.getElementById(link.hash.slice(1));
      target.tabIndex = -1;
      target.focus({ preventScroll: true });
      target.scrollIntoView();
    };
  }
  recall();
  if (location.hash.includes("tokens=")) document.getElementById("try").scrollIntoView();
}
