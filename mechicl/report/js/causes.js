// A switch for each intervention of mends.js.

function setUpCauses() {
  const boxOf = (name) => byId(`mend-${name}`);
  for (const name of MENDS) {
    boxOf(name).onchange = () => change({ mends: MENDS.filter((each) => boxOf(each).checked) });
    views.push(() => (boxOf(name).checked = state.mends.includes(name)));
  }
}
