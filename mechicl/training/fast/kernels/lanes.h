// A vector register of float32, on which arithmetic and comparisons work lane by lane. Needs GCC or Clang.
#pragma once
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

#if defined(__AVX512F__)
constexpr int LANES = 16;
#elif defined(__AVX2__)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif

using Lanes = float __attribute__((vector_size(4 * LANES)));
using IntLanes = int32_t __attribute__((vector_size(4 * LANES)));
using ByteLanes = int8_t __attribute__((vector_size(LANES)));
using Size = int64_t;

constexpr float EPS = 1e-5f;

inline Lanes maximum(Lanes a, Lanes b) { return a < b ? b : a; }

inline float sum_lanes(Lanes x) {
  float sum = 0;
  for (int lane = 0; lane < LANES; lane++) sum += x[lane];
  return sum;
}

inline Lanes inverse_std(Lanes variance) {
  for (int lane = 0; lane < LANES; lane++) variance[lane] = std::sqrt(variance[lane] + EPS);
  return 1.0f / variance;
}

// exp(x) as 2^n exp(r), with a Taylor series for the small r. Callers add the result to 1, so holding x within ±40
// loses nothing in float32, and it avoids denormal numbers, which are slow.
inline Lanes exponential(Lanes x) {
  x = -maximum(-maximum(x, Lanes{} - 40.0f), Lanes{} - 40.0f);
  IntLanes exponent = __builtin_convertvector(x * 1.44269504f + 127.5f, IntLanes);
  Lanes n = __builtin_convertvector(exponent - 127, Lanes);
  Lanes r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2, in two parts so that the first product is exact
  Lanes series = Lanes{} + 1.0f / 5040;
  for (float coefficient : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f})
    series = series * r + coefficient;
  return series * (Lanes)(exponent << 23);
}
