// The small operations on one row at a time. XLA could do them, but each would be a loop to compile in every layer.
#pragma once

#include "simd.h"

namespace nxd {

// One row of a matrix that is stored in panels.
template <typename Format>
void read_row(const Format* matrix, Index row, Index width, float* out) {
  const Format* from = matrix + row / kPanel * width * kPanel + row % kPanel;
  for (Index at = 0; at < width; ++at) out[at] = widen(from[at * kPanel]);
}

template <typename Format>
void rms_norm(const float* x, const Format* weight, Index width, float eps, float* out) {
  Floats squares{};
  Index at = 0;
  for (; at + kLanes <= width; at += kLanes) squares += load<Floats>(x + at) * load<Floats>(x + at);
  float total = sum(squares);
  for (; at < width; ++at) total += x[at] * x[at];
  const float scale = 1 / std::sqrt(total / width + eps);
  for (at = 0; at < width; ++at) out[at] = x[at] * scale * widen(weight[at]);
}

// `angles` holds `half` cosines and then `half` sines.
inline void rotate(const float* __restrict x, const float* angles, Index width, Index half, float* __restrict out) {
  for (Index at = 0; at < half; ++at) {
    const float cos = angles[at], sin = angles[half + at];
    out[at] = x[at] * cos - x[half + at] * sin;
    out[half + at] = x[half + at] * cos + x[at] * sin;
  }
  std::copy(x + 2 * half, x + width, out + 2 * half);
}

}  // namespace nxd
