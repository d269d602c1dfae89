// The ResNet's stem: a 7 × 7 convolution of stride 2, max pooling and ReLU. A lane is a group of batch norm, and has a
// kernel and a bias of its own, with its batch norm folded in. So the convolution's large output is never stored.
// Images are [set of lanes, image, row, column], padded to `size`. The convolution's output has `side` pixels a side.
#include "lanes.h"

constexpr Size KERNEL = 7, TAPS = KERNEL * KERNEL, CHANNELS = 64;
constexpr Size BLOCK = 4, PLACES = 3;  // the channels and output pixels that are computed at once, in registers

// Adds to sums[n][tap] the product of plane(n, row, column) with the pixel under the tap, summed over the output.
// It does so for the taps from row `first` of the kernel on.
template <int N, class Plane>
static void correlate(Plane plane, const Lanes* image, Lanes* sums, Size first, Size size, Size side) {
  for (Size i = first; i < KERNEL; i++) {
    Lanes sum[N][KERNEL] = {};
    for (Size row = 0; row < side; row++)
      for (Size column = 0; column < side; column++)
        for (Size j = 0; j < KERNEL; j++)
          for (int n = 0; n < N; n++) sum[n][j] += plane(n, row, column) * image[(2 * row + i) * size + 2 * column + j];
    for (int n = 0; n < N; n++)
      for (Size j = 0; j < KERNEL; j++) sums[n * TAPS + i * KERNEL + j] += sum[n][j];
  }
}

// The output pixel that a pooled pixel's window reads in one direction. Repeating the edge is as good as padding.
static Size window(Size pooled, Size offset, Size side) {
  return std::clamp<Size>(2 * pooled + offset - side % 2, 0, side - 1);
}

extern "C" {

// Sums over the 7 × 7 patches: of each tap, and of each product of two (the upper triangle). Both must start at zero.
void patch_moments(const Lanes* images, Lanes* first, Lanes* second, Size sets, Size n, Size size, Size side) {
  for (Size index = 0; index < sets * n; index++) {
    const Lanes* image = images + index * size * size;
    correlate<1>([](int, Size, Size) { return 1.0f; }, image, first + index / n * TAPS, 0, size, side);
    for (Size i = 0; i < KERNEL; i++) {
      Lanes* sums = second + (index / n * TAPS + i * KERNEL) * TAPS;
      auto from = [=](Size j) {
        return [=](int next, Size row, Size column) { return image[(2 * row + i) * size + 2 * column + j + next]; };
      };
      for (Size j = 0; j < KERNEL - 1; j += 2) correlate<2>(from(j), image, sums + j * TAPS, i, size, side);
      correlate<1>(from(KERNEL - 1), image, sums + (KERNEL - 1) * TAPS, i, size, side);
    }
  }
}

// `winner` is the place in its 3 × 3 window that each output came from, or -1 where ReLU cut it off.
void stem(const Lanes* images, const Lanes* kernels, const Lanes* biases, Lanes* y, ByteLanes* winner, Size sets,
          Size n, Size size, Size side) {
  const Size half = (side + 1) / 2, area = side * side;
  std::vector<Lanes> plane((area + PLACES) * BLOCK);
  std::vector<Size> corner;
  for (Size place = 0; place < area + PLACES; place++) corner.push_back(2 * (place % area / side * size + place % side));
  for (Size index = 0; index < sets * n; index++)
    for (Size block = 0; block < CHANNELS; block += BLOCK) {
      const Size channel = index / n * CHANNELS + block;
      const Lanes *image = images + index * size * size, *kernel = kernels + channel * TAPS;
      for (Size place = 0; place < area; place += PLACES) {
        Lanes sum[PLACES][BLOCK] = {};
        for (Size i = 0; i < KERNEL; i++)
          for (Size j = 0; j < KERNEL; j++)
            for (Size p = 0; p < PLACES; p++)
              for (Size c = 0; c < BLOCK; c++)
                sum[p][c] += image[corner[place + p] + i * size + j] * kernel[c * TAPS + i * KERNEL + j];
        for (Size p = 0; p < PLACES; p++)
          for (Size c = 0; c < BLOCK; c++) plane[(place + p) * BLOCK + c] = sum[p][c];
      }
      for (Size row = 0; row < half; row++)
        for (Size column = 0; column < half; column++)
          for (Size c = 0; c < BLOCK; c++) {
            Lanes top = -biases[channel + c];
            IntLanes best = IntLanes{} - 1;
            for (int w = 0; w < 9; w++) {
              Lanes value = plane[(window(row, w / 3, side) * side + window(column, w % 3, side)) * BLOCK + c];
              best = top < value ? IntLanes{} + w : best;
              top = maximum(top, value);
            }
            const Size out = ((index * half + row) * half + column) * CHANNELS + block + c;
            y[out] = top + biases[channel + c];
            winner[out] = __builtin_convertvector(best, ByteLanes);
          }
    }
}

// d_kernels and d_biases must start at zero.
void stem_backward(const Lanes* d_y, const ByteLanes* winner, const Lanes* images, Lanes* d_kernels, Lanes* d_biases,
                   Size sets, Size n, Size size, Size side) {
  const Size half = (side + 1) / 2;
  std::vector<Lanes> d_plane(side * side * 2);
  for (Size index = 0; index < sets * n; index++)
    for (Size block = 0; block < CHANNELS; block += 2) {
      const Size channel = index / n * CHANNELS + block;
      std::fill(d_plane.begin(), d_plane.end(), Lanes{});
      for (Size row = 0; row < half; row++)
        for (Size column = 0; column < half; column++)
          for (Size c = 0; c < 2; c++) {
            const Size out = ((index * half + row) * half + column) * CHANNELS + block + c;
            IntLanes best = __builtin_convertvector(winner[out], IntLanes);
            Lanes d = d_y[out];
            d_biases[channel + c] += best >= 0 ? d : Lanes{};
            for (int w = 0; w < 9; w++)
              d_plane[(window(row, w / 3, side) * side + window(column, w % 3, side)) * 2 + c] += best == w ? d : Lanes{};
          }
      auto plane = [&](int c, Size row, Size column) { return d_plane[(row * side + column) * 2 + c]; };
      correlate<2>(plane, images + index * size * size, d_kernels + channel * TAPS, 0, size, side);
    }
}
}
