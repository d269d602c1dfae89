// The ResNet of mechicl/model/encoder.py. A map is square, and its values run by row, column and channel.

// The weights of PyTorch's bilinear resampling with antialiasing, along one axis.
function resampling(from, to) {
  const scale = from / to;
  const reach = Math.max(scale, 1);
  const weight = range(to).flatMap((output) => {
    const centre = scale * (output + 0.5);
    const tent = range(from).map((input) => Math.max(0, 1 - Math.abs(input + 0.5 - centre) / reach));
    const total = sum(tent);
    return tent.map((each) => each / total);
  });
  return { weight: new Float32Array(weight), bias: new Float32Array(to) };
}

function transposed(matrix, columns) {
  const rows = matrix.length / columns;
  return matrix.map((_, index) => matrix[(index % rows) * columns + Math.floor(index / rows)]);
}

function resized(pixels, size) {
  const alongRows = resampling(Math.sqrt(pixels.length), size);
  const narrow = transposed(linear(pixels, alongRows), size);
  return transposed(linear(narrow, alongRows), size);
}

// For each place of the output, the kernel's window on the map, under TensorFlow's SAME padding with zeros.
function windows({ size, values }, kernel, stride) {
  const channels = values.length / size ** 2;
  const outputs = Math.ceil(size / stride);
  const before = Math.floor(Math.max((outputs - 1) * stride + kernel - size, 0) / 2);
  const found = new Float32Array((outputs * kernel) ** 2 * channels);
  let filled = 0;
  for (let place = 0; place < outputs ** 2; place++) {
    for (let offset = 0; offset < kernel ** 2; offset++) {
      const row = Math.floor(place / outputs) * stride + Math.floor(offset / kernel) - before;
      const column = (place % outputs) * stride + (offset % kernel) - before;
      if (row >= 0 && row < size && column >= 0 && column < size) {
        const start = (row * size + column) * channels;
        for (let channel = 0; channel < channels; channel++) found[filled + channel] = values[start + channel];
      }
      filled += channels;
    }
  }
  return { size: outputs, values: found };
}

function convolve(map, layer) {
  const { size, values } = windows(map, layer.kernel, layer.stride);
  return { size, values: linear(values, layer) };
}

const relu = ({ size, values }) => ({ size, values: values.map((value) => Math.max(value, 0)) });

// It follows a ReLU, so the padding's zeros never win over a value.
function maxPool(map) {
  const channels = map.values.length / map.size ** 2;
  const { size, values } = windows(map, 3, 2);
  const pooled = new Float32Array(size ** 2 * channels);
  for (let index = 0; index < values.length; index++) {
    const target = Math.floor(index / (9 * channels)) * channels + (index % channels);
    pooled[target] = Math.max(pooled[target], values[index]);
  }
  return { size, values: pooled };
}

function bottleneck(map, block) {
  const shortcut = block.shortcut ? convolve(map, block.shortcut) : map;
  const narrow = relu(convolve(map, block.narrow));
  const spatial = relu(convolve(narrow, block.spatial));
  const wide = convolve(spatial, block.widen);
  return relu({ size: wide.size, values: added(shortcut.values, wide.values) });
}

// From a square picture of any size, with 1 for white, to its embedding.
function encode(pixels) {
  const { size, invert, stem, blocks, centre, gain, centred } = data.encoder;
  const values = resized(pixels, size).map((value) => (invert ? 1 - value : value));
  const first = maxPool(relu(convolve({ size, values }, stem)));
  const last = blocks.reduce(bottleneck, first);
  const places = range(last.size ** 2);
  const means = centre.map(
    (_, channel) => sum(places.map((place) => last.values[place * WIDTH + channel])) / places.length,
  );
  const embedding = means.map((mean, channel) => (mean - centre[channel]) * gain[channel]);
  const offset = centred ? sum(embedding) / WIDTH : 0;
  return embedding.map((value) => value - offset);
}
