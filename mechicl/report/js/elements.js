// Content only ever enters the page as text or as nodes, never as markup.

const byId = (id) => document.getElementById(id);

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

// A screen reader repeats a live region whenever it is written to, even with the same words.
function write(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

const fixed = (number, digits) => Number(number.toFixed(digits)).toFixed(digits); // Never "-0.0".
const percent = (share) => `${Math.round(100 * share)}%`;
const counted = (number) => number.toLocaleString("en");
const rankName = (label) => (isTrained(label) ? `rank ${counted(rankOf(label))}` : "never trained");
const labelName = (label) => `label ${label} (${rankName(label)})`;

function bar(share) {
  const node = element("span", { className: "track" }, element("span", { className: "bar" }));
  node.style.setProperty("--share", share);
  return node;
}

function className(number) {
  if (number < 0) return "your drawing";
  if (number >= TRAINED_CLASSES) return `held-out character ${number - TRAINED_CLASSES + 1}`;
  return `the training character of rank ${counted(TRAINED_CLASSES - number)}`;
}

function groupName(key) {
  const count = GROUPS.get(key).length;
  if (ROLES.includes(key)) return count === 1 ? `the ${key} head` : `the ${count} ${key} heads`;
  return key.includes("H") ? key : `layer ${key.slice(1)}`;
}

// A menu's options for the roles, the layers and the single heads, or for the layers alone.
function groupOptions(withHeads) {
  const options = (keys) => keys.map((key) => new Option(groupName(key), key));
  const layers = options(range(LAYERS).map((layer) => `L${layer}`));
  if (!withHeads) return layers;
  const described = (head) => [head.name, ...Object.keys(head.roles)].join(", ");
  return [
    element("optgroup", { label: "By role" }, ...options(ROLES.filter((role) => GROUPS.has(role)))),
    element("optgroup", { label: "By layer" }, ...layers),
    element("optgroup", { label: "One head" }, ...data.heads.map((head) => new Option(described(head), head.name))),
  ];
}
