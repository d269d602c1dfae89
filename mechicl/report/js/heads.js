// A switch for each head, each layer and each role.

const isOff = (key) => GROUPS.get(key).every((head) => state.off.includes(head.name));

function toggle(key) {
  const chosen = GROUPS.get(key);
  const wasOff = isOff(key);
  const off = data.heads.filter((head) => (chosen.includes(head) ? !wasOff : state.off.includes(head.name)));
  change({ off: off.map((head) => head.name) });
}

function switchFor(key, ...content) {
  const button = element("button", { value: key, onclick: () => toggle(key) }, ...content);
  button.setAttribute("aria-label", `Switch off ${groupName(key)}`);
  views.push(() => button.setAttribute("aria-pressed", isOff(key)));
  return button;
}

function headSwitch(head) {
  const initials = Object.keys(head.roles).map((role) => role[0]);
  const track = bar(0);
  const button = switchFor(head.name, `H${head.index}`, element("b", {}, initials.join("")), track);
  button.title = [head.name, ...Object.keys(head.roles)].join(", ");
  views.push((result) => {
    const right = rightLabel(result.tokens);
    const weights = attentionOf(result, head, QUERY).filter((_, position) => result.tokens[position] === right);
    track.style.setProperty("--share", sum(weights));
  });
  return button;
}

// The grid is one stop of the Tab key, and the arrows move within it.
function rove(buttons, columns) {
  const steps = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns };
  buttons.forEach((button, index) => {
    button.tabIndex = index ? -1 : 0;
    button.onfocus = () => buttons.forEach((each) => (each.tabIndex = each === button ? 0 : -1));
    button.onkeydown = (event) => {
      if (!(event.key in steps) || event.altKey) return;
      event.preventDefault();
      buttons[index + steps[event.key]]?.focus();
    };
  });
}

function setUpHeads() {
  const rows = range(LAYERS).map((layer) => [
    switchFor(`L${layer}`, `L${layer}`),
    ...GROUPS.get(`L${layer}`).map(headSwitch),
  ]);
  rows.forEach(([layer]) => layer.classList.add("layer"));
  byId("heads").style.setProperty("--columns", HEADS + 1);
  byId("heads").append(...rows.flat());
  rove(rows.flat(), HEADS + 1);
  const roles = ROLES.filter((role) => GROUPS.has(role));
  byId("roles").append(...roles.map((role) => switchFor(role, element("b", {}, role[0]), ` ${groupName(role)}`)));
}
