// What lab.py wrote into the page. Every packed tensor becomes a flat Float32Array, row after row.

function bufferOf(base64) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  return bytes.buffer;
}

function unpacked(_, value) {
  if (value?.float32 !== undefined) return new Float32Array(bufferOf(value.float32));
  if (value?.int16 === undefined) return value;
  const table = new Float32Array(new Int16Array(bufferOf(value.int16)));
  const width = table.length / value.scales.length;
  value.scales.forEach((scale, row) => {
    for (let index = row * width; index < (row + 1) * width; index++) table[index] *= scale;
  });
  return table;
}

const data = JSON.parse(document.getElementById("data").textContent, unpacked);

const WIDTH = data.transformer.width;
const HEADS = data.transformer.heads;
const HEAD_WIDTH = WIDTH / HEADS;
const LAYERS = data.transformer.blocks.length;
const LABELS = data.transformer.labels.length / WIDTH;
const POSITIONS = data.transformer.positions.length / WIDTH;
const QUERY = POSITIONS - 1;

const range = (length) => Array.from({ length }, (_, index) => index);
const sum = (numbers) => numbers.reduce((total, each) => total + each, 0);
const dot = (a, b) => a.reduce((total, value, index) => total + value * b[index], 0);
const rowOf = (table, row, width = WIDTH) => table.subarray(row * width, (row + 1) * width);

const PICTURE_PLACES = range(POSITIONS).filter((position) => position % 2 === 0);
const LABEL_PLACES = range(POSITIONS).filter((position) => position % 2 === 1);
