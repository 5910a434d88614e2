// Causal attention over the live positions of a cache, as two products with the matmul kernel.
#pragma once

#include <vector>

#include "matmul.h"

namespace nxd {

// A row of a step's `rows` input, as in layers/cache.py.
struct Row {
  std::int32_t slot, start, length, total;
};

template <typename Format>
struct Attention {
  const float* q;      // [batch][tokens][heads][dim], and `out` likewise
  const float *k, *v;  // [batch][tokens][kv_heads][dim]
  Format* keys;        // [slots][kv_heads][places / kPanel][dim][kPanel]
  Format* values;      // [slots][kv_heads][dim / kPanel][places][kPanel]
  const Row* rows;     // [batch]
  const std::int32_t* positions;  // [batch][tokens]: how many places before its own belong to a token's sequence
  float* out;
  Index batch, tokens, heads, kv_heads, dim, places, window;
  float scale;

  void run(int threads) const {
    std::fill_n(out, batch * tokens * heads * dim, 0.0f);  // for the padding
    parallel_for(tokens > 1 ? threads : 1, batch * kv_heads, [&](Index at) { write(at / kv_heads, at % kv_heads); });
    const Index tiles = ceil_div(tokens * heads / kv_heads, kTileRows);
    parallel_for(threads, batch * kv_heads * tiles,
                 [&](Index at) { read(at / tiles / kv_heads, at / tiles % kv_heads, at % tiles * kTileRows); });
  }

 private:
  Format* keys_of(Index b, Index head) const {
    return keys + (rows[b].slot * kv_heads + head) * ceil_div(places, kPanel) * dim * kPanel;
  }
  Format* values_of(Index b, Index head) const {
    return values + (rows[b].slot * kv_heads + head) * ceil_div(dim, kPanel) * places * kPanel;
  }

  void write(Index b, Index head) const {
    Format *to_keys = keys_of(b, head), *to_values = values_of(b, head);
    for (Index token = 0; token < rows[b].length; ++token) {
      const Index place = rows[b].start + token, from = ((b * tokens + token) * kv_heads + head) * dim;
      for (Index d = 0; d < dim; ++d) {
        narrow(k[from + d], to_keys[(place / kPanel * dim + d) * kPanel + place % kPanel]);
        narrow(v[from + d], to_values[(d / kPanel * places + place) * kPanel + d % kPanel]);
      }
    }
  }

  // One tile of the queries that share a KV head, which are numbered by token and then by head.
  void read(Index b, Index head, Index first_query) const {
    const Index group = heads / kv_heads;
    const Index count = std::min<Index>(kTileRows, rows[b].length * group - first_query);
    if (count <= 0) return;
    const auto offset = [&](Index r) {
      return ((b * tokens + (first_query + r) / group) * heads + head * group + (first_query + r) % group) * dim;
    };
    const auto end_of = [&](Index r) { return rows[b].start + (first_query + r) / group + 1; };
    const auto begin_of = [&](Index r) {
      return end_of(r) - std::min<Index>(window, positions[b * tokens + (first_query + r) / group] + 1);
    };
    const Index end = end_of(count - 1);
    Index begin = end;
    for (Index r = 0; r < count; ++r) begin = std::min(begin, begin_of(r));

    thread_local std::vector<float> scratch;
    if (const std::size_t size = kTileRows * (dim + end); scratch.size() < size) scratch.resize(2 * size);
    float *queries = scratch.data(), *scores = queries + kTileRows * dim;
    for (Index r = 0; r < count; ++r) std::copy_n(q + offset(r), dim, queries + r * dim);
    const Product<Format> by_keys{queries, dim, keys_of(b, head), dim * kPanel, dim, scores, end, end};
    multiply(by_keys, count, begin / kPanel, ceil_div(end, kPanel));

    float totals[kTileRows];
    for (Index r = 0; r < count; ++r) {
      float *row = scores + r * end, *visible = row + begin_of(r);
      const Index size = end_of(r) - begin_of(r);
      totals[r] = exponentiate(visible, size, maximum(visible, size), scale, visible);
      std::fill(row + begin, visible, 0.0f);
      std::fill(visible + size, row + end, 0.0f);
    }

    float* results = queries;
    const Product<Format> by_values{
        scores + begin, end, values_of(b, head) + begin * kPanel, places * kPanel, end - begin, results, dim, dim};
    multiply(by_values, count, 0, ceil_div(dim, kPanel));
    for (Index r = 0; r < count; ++r) {
      float* to = out + offset(r);
      for (Index d = 0; d < dim; ++d) to[d] = results[r * dim + d] / totals[r];
    }
  }
};

}  // namespace nxd
