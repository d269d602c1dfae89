// The ResNet's stem: a 7 × 7 convolution of stride 2, max pooling and ReLU. A lane is a group of batch norm, and has a
// kernel and a bias of its own, with its batch norm folded in. So the convolution's large output is never stored.
// Images are [set of lanes, image, row, column], padded to `size`. The convolution's output has `side` pixels a side.
#include <array>

#include "lanes.h"

constexpr Size KERNEL = 7, TAPS = KERNEL * KERNEL, CHANNELS = 64;
// The channels and output pixels that are computed at once, in registers. AVX-512 has twice as many of those.
constexpr Size BLOCK = 4, PLACES = LANES == 16 ? 5 : 3;
constexpr Size PITCH = CHANNELS + 1;  // pixels a power of two apart would compete for one set of the cache

// Adds to sums[n][tap] the product of plane(n, row, column) with the pixel under the tap, summed over the output.
// It does so for the taps from row `first` of the kernel on.
template <int N, class Plane>
static void correlate(Plane plane, const Lanes* image, Lanes* sums, Size first, Size size, Size rows, Size side) {
  for (Size i = first; i < KERNEL; i++) {
    Lanes sum[N][KERNEL] = {};
    for (Size row = 0; row < rows; row++)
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

// The three rows of the convolution's output that one row of windows reads. They fit in the cache, and an image's do not.
struct Rows {
  const Size side;
  std::vector<Lanes> values;

  explicit Rows(Size side) : side(side), values(3 * side * PITCH) {}

  Lanes* at(Size row, Size column) { return &values[(row % 3 * side + column) * PITCH]; }

  std::array<Lanes*, 9> under(Size row, Size column) {
    std::array<Lanes*, 9> places;
    for (int w = 0; w < 9; w++) places[w] = at(window(row, w / 3, side), window(column, w % 3, side));
    return places;
  }
};

// One row of the output, from the seven rows that start at `pixels`. The last block overlaps the one before it.
static void convolve_row(const Lanes* pixels, const Lanes* kernels, Lanes* out, Size size, Size side) {
  for (Size block = 0; block < CHANNELS; block += BLOCK)
    for (Size start = 0; start < side; start += PLACES) {
      const Size column = std::min(start, side - PLACES);
      Lanes sum[PLACES][BLOCK] = {};
      for (Size i = 0; i < KERNEL; i++)
        for (Size j = 0; j < KERNEL; j++)
          for (Size p = 0; p < PLACES; p++)
            for (Size c = 0; c < BLOCK; c++)
              sum[p][c] += pixels[i * size + 2 * (column + p) + j] * kernels[(block + c) * TAPS + i * KERNEL + j];
      for (Size p = 0; p < PLACES; p++)
        for (Size c = 0; c < BLOCK; c++) out[(column + p) * PITCH + block + c] = sum[p][c];
    }
}

extern "C" {

// Sums over the 7 × 7 patches: of each tap, and of each product of two (the upper triangle). Both must start at zero.
void patch_moments(const Lanes* images, Lanes* first, Lanes* second, Size sets, Size n, Size size, Size side) {
  for (Size index = 0; index < sets * n; index++) {
    const Lanes* image = images + index * size * size;
    correlate<1>([](int, Size, Size) { return 1.0f; }, image, first + index / n * TAPS, 0, size, side, side);
    for (Size i = 0; i < KERNEL; i++) {
      Lanes* sums = second + (index / n * TAPS + i * KERNEL) * TAPS;
      auto from = [=](Size j) {
        return [=](int next, Size row, Size column) { return image[(2 * row + i) * size + 2 * column + j + next]; };
      };
      for (Size j = 0; j < KERNEL - 1; j += 2) correlate<2>(from(j), image, sums + j * TAPS, i, size, side, side);
      correlate<1>(from(KERNEL - 1), image, sums + (KERNEL - 1) * TAPS, i, size, side, side);
    }
  }
}

// `winner` is the place in its 3 × 3 window that each output came from, or -1 where ReLU cut it off.
void stem(const Lanes* images, const Lanes* kernels, const Lanes* biases, Lanes* y, ByteLanes* winner, Size sets,
          Size n, Size size, Size side) {
  const Size half = (side + 1) / 2;
  Rows rows(side);
  for (Size index = 0; index < sets * n; index++)
    for (Size row = 0, next = 0; row < half; row++) {
      const Size set = index / n * CHANNELS;
      for (; next <= window(row, 2, side); next++)
        convolve_row(images + (index * size + 2 * next) * size, kernels + set * TAPS, rows.at(next, 0), size, side);
      for (Size column = 0; column < half; column++) {
        const auto places = rows.under(row, column);
        for (Size c = 0; c < CHANNELS; c++) {
          Lanes top = -biases[set + c];
          IntLanes best = IntLanes{} - 1;
          for (int w = 0; w < 9; w++) {
            best = top < places[w][c] ? IntLanes{} + w : best;
            top = maximum(top, places[w][c]);
          }
          *y++ = top + biases[set + c];
          *winner++ = __builtin_convertvector(best, ByteLanes);
        }
      }
    }
}

// d_kernels and d_biases must start at zero.
void stem_backward(const Lanes* d_y, const ByteLanes* winner, const Lanes* images, Lanes* d_kernels, Lanes* d_biases,
                   Size sets, Size n, Size size, Size side) {
  const Size half = (side + 1) / 2;
  Rows d_rows(side);
  for (Size index = 0; index < sets * n; index++)
    for (Size row = 0, next = 0; row < half; row++) {
      const Size set = index / n * CHANNELS;
      for (Size column = 0; column < half; column++) {
        const auto places = d_rows.under(row, column);
        for (Size c = 0; c < CHANNELS; c++) {
          const IntLanes best = __builtin_convertvector(*winner++, IntLanes);
          const Lanes d = *d_y++;
          d_biases[set + c] += best >= 0 ? d : Lanes{};
          for (int w = 0; w < 9; w++) places[w][c] += best == w ? d : Lanes{};
        }
      }
      // A row is complete once no later window reaches it.
      for (; next < (row + 1 < half ? window(row + 1, 0, side) : side); next++) {
        const Lanes* pixels = images + (index * size + 2 * next) * size;
        Lanes* d_row = d_rows.at(next, 0);
        for (Size c = 0; c < CHANNELS; c += 2) {
          auto plane = [=](int other, Size, Size column) { return d_row[column * PITCH + c + other]; };
          correlate<2>(plane, pixels, d_kernels + (set + c) * TAPS, 0, size, 1, side);
        }
        std::fill_n(d_row, side * PITCH, Lanes{});
      }
    }
}
}
