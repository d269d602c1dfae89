// LayerNorm, GELU and causal attention. Activations are [feature, position, episode], and the sizes `episodes` and
// `columns` (positions times episodes) count whole registers. A name that starts with d_ is the loss's gradient.
#include "lanes.h"

extern "C" {

int lanes() { return LANES; }

void layer_norm(const Lanes* x, const float* w, const float* b, Lanes* y, Lanes* mean, Lanes* scale, Size width,
                Size columns) {
  std::fill_n(mean, columns, Lanes{});
  std::fill_n(scale, columns, Lanes{});
  for (Size f = 0; f < width; f++)
    for (Size c = 0; c < columns; c++) mean[c] += x[f * columns + c] * (1.0f / width);
  for (Size f = 0; f < width; f++)
    for (Size c = 0; c < columns; c++) scale[c] += (x[f * columns + c] - mean[c]) * (x[f * columns + c] - mean[c]);
  for (Size c = 0; c < columns; c++) scale[c] = inverse_std(scale[c] / float(width));
  for (Size f = 0; f < width; f++)
    for (Size c = 0; c < columns; c++) y[f * columns + c] = (x[f * columns + c] - mean[c]) * scale[c] * w[f] + b[f];
}

void layer_norm_backward(const Lanes* d_y, const Lanes* x, const float* w, const Lanes* mean, const Lanes* scale,
                         Lanes* d_x, float* d_w, float* d_b, Size width, Size columns) {
  // The gradient's parts along a constant and along the normalised input. Normalising removes both.
  std::vector<Lanes> constant(columns), along(columns);
  for (Size f = 0; f < width; f++) {
    Lanes for_w{}, for_b{};
    for (Size c = 0; c < columns; c++) {
      Lanes d = d_y[f * columns + c], product = d * (x[f * columns + c] - mean[c]) * scale[c];
      for_b += d, for_w += product;
      constant[c] += d * (w[f] / width), along[c] += product * (w[f] / width);
    }
    d_w[f] = sum_lanes(for_w), d_b[f] = sum_lanes(for_b);
  }
  for (Size f = 0; f < width; f++)
    for (Size c = 0, i = f * columns; c < columns; c++, i++)
      d_x[i] = (d_y[i] * w[f] - constant[c] - (x[i] - mean[c]) * scale[c] * along[c]) * scale[c];
}

// The tanh GELU of x + b, as x sigmoid(LINEAR x + CUBIC x³). It overwrites x with the GELU's slope.
void gelu(Lanes* x, const float* b, Lanes* y, Size width, Size columns) {
  constexpr float LINEAR = 1.5957691216f, CUBIC = 0.044715f * LINEAR;
  for (Size f = 0; f < width; f++)
    for (Size i = f * columns; i < (f + 1) * columns; i++) {
      Lanes pre = x[i] + b[f], square = pre * pre;
      Lanes gate = 1.0f / (1.0f + exponential(pre * (-LINEAR - CUBIC * square)));
      y[i] = pre * gate;
      x[i] = gate + y[i] * (1.0f - gate) * (LINEAR + 3 * CUBIC * square);
    }
}

void gelu_backward(const Lanes* d_y, const Lanes* slope, Lanes* d_x, float* d_b, Size width, Size columns) {
  for (Size f = 0; f < width; f++) {
    Lanes sum{};
    for (Size i = f * columns; i < (f + 1) * columns; i++) sum += d_x[i] = d_y[i] * slope[i];
    d_b[f] = sum_lanes(sum);
  }
}

// Attention from the last `queries` positions. It adds the bias to qkv in place. The pattern is stored in the order of
// the loops, for the keys that the causal mask leaves.
void attention(Lanes* qkv, const float* b, Lanes* z, Lanes* pattern, Size heads, Size positions, Size queries,
               Size episodes) {
  const Size row = positions * episodes, part = heads * D_HEAD * row, first = positions - queries;
  for (Size f = 0; f < 3 * heads * D_HEAD; f++)
    for (Size c = 0; c < row; c++) qkv[f * row + c] += b[f];
  for (Size head = 0; head < heads; head++)
    for (Size e = 0; e < episodes; e++) {
      const Lanes *q = qkv + head * D_HEAD * row + e, *k = q + part, *v = k + part;
      for (Size i = first; i < positions; pattern += ++i) {
        Lanes query[D_HEAD], mixed[D_HEAD] = {}, top = Lanes{} - INFINITY, total{};
        for (Size d = 0; d < D_HEAD; d++) query[d] = q[d * row + i * episodes] * (1 / std::sqrt(float(D_HEAD)));
        for (Size j = 0; j <= i; j++) {
          Lanes score{};
          for (Size d = 0; d < D_HEAD; d++) score += query[d] * k[d * row + j * episodes];
          top = maximum(top, pattern[j] = score);
        }
        for (Size j = 0; j <= i; j++) total += pattern[j] = exponential(pattern[j] - top);
        total = 1.0f / total;
        for (Size j = 0; j <= i; j++) {
          Lanes weight = pattern[j] *= total;
          for (Size d = 0; d < D_HEAD; d++) mixed[d] += weight * v[d * row + j * episodes];
        }
        for (Size d = 0; d < D_HEAD; d++) z[((head * D_HEAD + d) * queries + i - first) * episodes + e] = mixed[d];
      }
    }
}

// d_qkv must start at zero.
void attention_backward(const Lanes* d_z, const Lanes* qkv, const Lanes* pattern, Lanes* d_qkv, float* d_b, Size heads,
                        Size positions, Size queries, Size episodes) {
  const Size row = positions * episodes, part = heads * D_HEAD * row, first = positions - queries;
  std::vector<Lanes> d_pattern(positions);
  for (Size head = 0; head < heads; head++)
    for (Size e = 0; e < episodes; e++) {
      const Lanes *q = qkv + head * D_HEAD * row + e, *k = q + part, *v = k + part;
      Lanes *d_q = d_qkv + head * D_HEAD * row + e, *d_k = d_q + part, *d_v = d_k + part;
      for (Size i = first; i < positions; pattern += ++i) {
        Lanes d_mixed[D_HEAD], query[D_HEAD], d_query[D_HEAD] = {}, expected{};
        for (Size d = 0; d < D_HEAD; d++) {
          d_mixed[d] = d_z[((head * D_HEAD + d) * queries + i - first) * episodes + e];
          query[d] = q[d * row + i * episodes];
        }
        for (Size j = 0; j <= i; j++) {
          Lanes sum{}, weight = pattern[j];
          for (Size d = 0; d < D_HEAD; d++) {
            sum += d_mixed[d] * v[d * row + j * episodes];
            d_v[d * row + j * episodes] += d_mixed[d] * weight;
          }
          expected += weight * (d_pattern[j] = sum);
        }
        for (Size j = 0; j <= i; j++) {
          Lanes d_score = pattern[j] * (d_pattern[j] - expected) * (1 / std::sqrt(float(D_HEAD)));
          for (Size d = 0; d < D_HEAD; d++) {
            d_query[d] += d_score * k[d * row + j * episodes];
            d_k[d * row + j * episodes] += d_score * query[d];
          }
        }
        for (Size d = 0; d < D_HEAD; d++) d_q[d * row + i * episodes] = d_query[d];
      }
    }
  for (Size f = 0; f < 3 * heads * D_HEAD; f++) {
    Lanes sum{};
    for (Size c = 0; c < row; c++) sum += d_qkv[f * row + c];
    d_b[f] = sum_lanes(sum);
  }
}
}
