// One query's attention, with a bias, over keys and values that are stored row by row.
#pragma once

#include <vector>

#include "simd.h"

namespace nxd {

// q, out: [dim]. keys, values: [count][dim]. bias: [count]. Places at the end that are masked are not read.
template <typename Format>
void recall(const float* q, const Format* keys, const Format* values, const float* bias, Index count, Index dim,
            float* out) {
  constexpr Index kPair = 2 * kLanes;
  constexpr float kMasked = -1e8f;
  while (count > 1 && bias[count - 1] < kMasked) --count;
  const Index whole = dim / kPair * kPair;
  thread_local std::vector<float> scratch;
  if (Index(scratch.size()) < count + whole) scratch.resize(2 * (count + whole));
  float *scores = scratch.data(), *query = scores + count;

  // The query, in the order in which `load_pair` gives a key.
  Floats first, second;
  for (int lane = 0; lane < kLanes; ++lane) first[lane] = lane, second[lane] = kLanes + lane;
  float order[kPair];
  store_pair<Format>(order, first, second);
  for (Index d = 0; d < whole; ++d) query[d / kPair * kPair + Index(order[d % kPair])] = q[d];

  for (Index place = 0; place < count; ++place) {
    const Format* key = keys + place * dim;
    Floats total{}, a, b;
    for (Index d = 0; d < whole; d += kPair) {
      load_pair(key + d, a, b);
      total += a * load<Floats>(query + d) + b * load<Floats>(query + d + kLanes);
    }
    scores[place] = sum(total) + bias[place];
    for (Index d = whole; d < dim; ++d) scores[place] += q[d] * widen(key[d]);
  }
  const float share = 1 / exponentiate(scores, count, maximum(scores, count), 1, scores);

  for (Index d = 0; d < whole; d += kPair) {
    Floats sum_a{}, sum_b{}, a, b;
    for (Index place = 0; place < count; ++place) {
      load_pair(values + place * dim + d, a, b);
      sum_a += scores[place] * a;
      sum_b += scores[place] * b;
    }
    store_pair<Format>(out + d, sum_a * share, sum_b * share);
  }
  for (Index d = whole; d < dim; ++d) {
    float total = 0;
    for (Index place = 0; place < count; ++place) total += scores[place] * widen(values[place * dim + d]);
    out[d] = total * share;
  }
}

}  // namespace nxd
