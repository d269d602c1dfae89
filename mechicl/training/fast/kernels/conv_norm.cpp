// A convolution with batch norm, as in the ResNet's blocks. Activations are [set of lanes, image, pixel, channel], and
// a lane is a group of batch norm. reads[tap, place] is the input pixel under a tap at an output pixel, or -1 for none.
#include "lanes.h"

constexpr Size BLOCK = 4, IMAGES = 3;  // the channels and images that are computed at once, in registers

extern "C" {

// The weight from input channel i to output channel o is w[o * out_stride + i * in_stride + tap]. With the strides
// swapped and `reads` inverted, this is also the gradient of the input.
void convolve(const Lanes* x, const float* w, const int32_t* reads, Lanes* y, Size n, Size pixels, Size places,
              Size taps, Size inputs, Size outputs, Size in_stride, Size out_stride) {
  for (Size start = 0; start < n; start += IMAGES) {
    Size image[IMAGES];
    for (Size m = 0; m < IMAGES; m++) image[m] = std::min(start + m, n - 1);
    for (Size place = 0; place < places; place++)
      for (Size block = 0; block < outputs; block += BLOCK) {
        Lanes sum[IMAGES][BLOCK] = {};
        for (Size tap = 0; tap < taps; tap++)
          if (Size pixel = reads[tap * places + place]; pixel >= 0)
            for (Size i = 0; i < inputs; i++)
              for (Size m = 0; m < IMAGES; m++)
                for (Size o = 0; o < BLOCK; o++)
                  sum[m][o] += x[(image[m] * pixels + pixel) * inputs + i] * w[(block + o) * out_stride + i * in_stride + tap];
        for (Size m = 0; m < IMAGES; m++)
          for (Size o = 0; o < BLOCK; o++) y[(image[m] * places + place) * outputs + block + o] = sum[m][o];
      }
  }
}

// d_w is [output, input, tap].
void weight_gradient(const Lanes* d_y, const Lanes* x, const int32_t* reads, float* d_w, Size n, Size pixels,
                     Size places, Size taps, Size inputs, Size outputs) {
  std::vector<Lanes> sums(outputs * inputs);
  constexpr Size CHUNK = 48;  // pixels whose activations stay in the cache
  for (Size tap = 0; tap < taps; tap++) {
    std::vector<std::pair<const Lanes*, const Lanes*>> terms;
    for (Size image = 0; image < n; image++)
      for (Size place = 0; place < places; place++)
        if (Size pixel = reads[tap * places + place]; pixel >= 0)
          terms.emplace_back(d_y + (image * places + place) * outputs, x + (image * pixels + pixel) * inputs);
    const Size count = terms.size();
    std::fill(sums.begin(), sums.end(), Lanes{});
    for (Size start = 0; start < count; start += CHUNK)
      for (Size in = 0; in < inputs; in += BLOCK)
        for (Size out = 0; out < outputs; out += BLOCK) {
          Lanes sum[BLOCK][BLOCK] = {};
          for (Size term = start; term < std::min(start + CHUNK, count); term++)
            for (Size o = 0; o < BLOCK; o++)
              for (Size i = 0; i < BLOCK; i++) sum[o][i] += terms[term].first[out + o] * terms[term].second[in + i];
          for (Size o = 0; o < BLOCK; o++)
            for (Size i = 0; i < BLOCK; i++) sums[(out + o) * inputs + in + i] += sum[o][i];
        }
    for (Size pair = 0; pair < outputs * inputs; pair++) d_w[pair * taps + tap] = sum_lanes(sums[pair]);
  }
}

// Normalises x in place, over its `rows` (images times pixels). Then y = x * w + b, plus the shortcut if there is one,
// through ReLU if `relu`. The running averages move towards the groups' mean statistics.
void batch_norm(Lanes* x, const float* w, const float* b, const Lanes* shortcut, Lanes* y, Lanes* scale,
                float* running_mean, float* running_variance, Size relu, Size sets, Size rows, Size channels) {
  constexpr float MOMENTUM = 0.1f;
  for (Size c = 0; c < channels; c++) running_mean[c] *= 1 - MOMENTUM, running_variance[c] *= 1 - MOMENTUM;
  for (Size set = 0; set < sets; set++, scale += channels) {
    const Size begin = set * rows * channels, end = begin + rows * channels;
    std::vector<Lanes> mean(channels), variance(channels);
    for (Size i = begin; i < end; i += channels)
      for (Size c = 0; c < channels; c++) mean[c] += x[i + c];
    for (Lanes& sum : mean) sum /= float(rows);
    for (Size i = begin; i < end; i += channels)
      for (Size c = 0; c < channels; c++) variance[c] += (x[i + c] - mean[c]) * (x[i + c] - mean[c]);
    for (Size c = 0; c < channels; c++) {
      scale[c] = inverse_std(variance[c] /= float(rows));
      running_mean[c] += MOMENTUM * sum_lanes(mean[c]) / (sets * LANES);
      running_variance[c] += MOMENTUM * sum_lanes(variance[c]) / (sets * LANES);
    }
    for (Size row = begin; row < end; row += channels)
      for (Size c = 0, i = row; c < channels; c++, i++) {
        Lanes value = (x[i] = (x[i] - mean[c]) * scale[c]) * w[c] + b[c];
        if (shortcut) value += shortcut[i];
        y[i] = relu ? maximum(value, Lanes{}) : value;
      }
  }
}

// d_shortcut is the gradient before ReLU. Without a shortcut, it may be the same memory as d_x.
void batch_norm_backward(const Lanes* d_y, const Lanes* y, const Lanes* normal, const float* w, const Lanes* scale,
                         Lanes* d_shortcut, Lanes* d_x, float* d_w, float* d_b, Size relu, Size sets, Size rows,
                         Size channels) {
  std::fill_n(d_w, channels, 0.0f);
  std::fill_n(d_b, channels, 0.0f);
  for (Size set = 0; set < sets; set++, scale += channels) {
    const Size begin = set * rows * channels, end = begin + rows * channels;
    std::vector<Lanes> constant(channels), along(channels);
    for (Size row = begin; row < end; row += channels)
      for (Size c = 0, i = row; c < channels; c++, i++) {
        Lanes d = d_shortcut[i] = relu ? (y[i] > 0 ? d_y[i] : Lanes{}) : d_y[i];
        constant[c] += d, along[c] += d * normal[i];
      }
    for (Size c = 0; c < channels; c++) {
      d_b[c] += sum_lanes(constant[c]), d_w[c] += sum_lanes(along[c]);
      constant[c] /= float(rows), along[c] /= float(rows);
    }
    for (Size row = begin; row < end; row += channels)
      for (Size c = 0, i = row; c < channels; c++, i++)
        d_x[i] = (d_shortcut[i] - constant[c] - normal[i] * along[c]) * scale[c] * w[c];
  }
}
}
