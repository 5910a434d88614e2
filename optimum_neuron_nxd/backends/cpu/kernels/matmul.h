// Products of float rows with a matrix stored in panels.
//
// Every output is one running sum over the depth, in order, whatever tile or thread it falls in. So a row's result
// does not depend on the rows beside it.
#pragma once

#include "pool.h"
#include "simd.h"

namespace nxd {

constexpr int kTileRows = 6;  // with one panel, fills the vector registers of both AVX2 and NEON

template <typename Format>
struct Product {
  const float* x;  // [rows][depth], with rows `x_stride` apart
  Index x_stride;
  const Format* panels;  // each [depth][kPanel], `panel_stride` apart
  Index panel_stride;
  Index depth;
  float* out;  // [rows][columns], with rows `out_stride` apart
  Index out_stride;
  Index columns;
};

template <int Rows, int Panels, typename Format>
void multiply_tile(const Product<Format>& p, Index row, Index panel) {
  constexpr int kPairs = kPanel / (2 * kLanes);
  constexpr int kAhead = 1024 / sizeof(Format);
  const float* x = p.x + row * p.x_stride;
  const Format* w = p.panels + panel * p.panel_stride;
  Floats sums[Rows][Panels * kPairs][2] = {};
  for (Index k = 0; k < p.depth; ++k, ++x, w += kPanel) {
    NXD_UNROLL for (int pair = 0; pair < Panels * kPairs; ++pair) {
      const Format* at = w + pair / kPairs * p.panel_stride + pair % kPairs * 2 * kLanes;
      if (pair % kPairs == 0) __builtin_prefetch(at + kAhead);
      Floats a, b;
      load_pair(at, a, b);
      NXD_UNROLL for (int r = 0; r < Rows; ++r) {
        const Floats factor = splat(x[r * p.x_stride]);
        sums[r][pair][0] += factor * a;
        sums[r][pair][1] += factor * b;
      }
    }
  }
  const Index columns = std::min<Index>(Panels * kPanel, p.columns - panel * kPanel);
  NXD_UNROLL for (int r = 0; r < Rows; ++r) {
    float* out = p.out + (row + r) * p.out_stride + panel * kPanel;
    float edge[Panels * kPanel];
    float* to = columns == Panels * kPanel ? out : edge;
    NXD_UNROLL for (int pair = 0; pair < Panels * kPairs; ++pair) {
      store_pair<Format>(to + pair * 2 * kLanes, sums[r][pair][0], sums[r][pair][1]);
    }
    if (to == edge) std::copy_n(edge, columns, out);
  }
}

template <int Rows, typename Format>
void multiply_rows(const Product<Format>& p, Index row, Index panel, Index end) {
  if constexpr (Rows <= 3) {  // too few sums to hide the latency of a multiply-add, unless panels are paired
    for (; panel + 2 <= end; panel += 2) multiply_tile<Rows, 2>(p, row, panel);
  }
  for (; panel < end; ++panel) multiply_tile<Rows, 1>(p, row, panel);
}

// All `rows` by the panels from `first` up to `end`.
template <typename Format>
void multiply(const Product<Format>& p, Index rows, Index first, Index end) {
  constexpr void (*kByRows[])(const Product<Format>&, Index, Index, Index) = {
      multiply_rows<1, Format>, multiply_rows<2, Format>, multiply_rows<3, Format>,
      multiply_rows<4, Format>, multiply_rows<5, Format>, multiply_rows<6, Format>};
  const Index tiles = ceil_div(rows, kTileRows);
  for (Index tile = 0; tile < tiles; ++tile) {
    const Index row = rows * tile / tiles;  // of even heights, since a low tile is slow
    kByRows[rows * (tile + 1) / tiles - row - 1](p, row, first, end);
  }
}

// out[rows][columns] = x[rows][depth] times the transposed matrix [columns][depth].
template <typename Format>
void linear(const float* x, const Format* matrix, float* out, Index rows, Index depth, Index columns, int threads) {
  constexpr Index kTaskPanels = 2;
  const Product<Format> product{x, depth, matrix, depth * kPanel, depth, out, columns, columns};
  const Index panels = ceil_div(columns, kPanel);
  parallel_for(threads, ceil_div(panels, kTaskPanels), [&](Index task) {
    multiply(product, rows, task * kTaskPanels, std::min(panels, (task + 1) * kTaskPanels));
  });
}

}  // namespace nxd
