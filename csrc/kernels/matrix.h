// Packing checkpoint tensors into panels, and reading embedding rows back out of them.
#pragma once

#include "integer_formats.h"

namespace sooner::SOONER_VARIANT {

template <class Body>
SOONER_INLINE void with_format(Format format, Body body) {
  switch (format) {
    case Format::float32: return body(PlainFormat<float>{});
    case Format::float16: return body(PlainFormat<Float16>{});
    case Format::bfloat16: return body(Bfloat16Format{});
    case Format::int8: return body(Int8Format{});
    case Format::int4: return body(Int4Format{});
  }
}

inline int outputs_per_panel(const Matrix& matrix) { return matrix.gated() ? kPanel / 2 : kPanel; }
inline int panel_count(const Matrix& matrix) { return divide_up(matrix.outputs, outputs_per_panel(matrix)); }
inline int group_count(const Matrix& matrix) { return divide_up(matrix.inputs, kGroup); }

template <class F>
typename F::Weights* panel_weights(const Matrix& matrix, int panel) {
  return reinterpret_cast<typename F::Weights*>(matrix.panels) + std::ptrdiff_t{panel} * group_count(matrix);
}

inline std::size_t expert_bytes(const Matrix& matrix) {
  std::size_t group_bytes = 0;
  with_format(matrix.format, [&]<class F>(F) { group_bytes = sizeof(typename F::Weights); });
  return group_bytes * group_count(matrix) * panel_count(matrix);
}

inline std::size_t packed_bytes(const Matrix& matrix) { return expert_bytes(matrix) * matrix.experts; }

inline Matrix expert_of(Matrix matrix, int expert) {
  matrix.panels += expert * expert_bytes(matrix);
  if (matrix.bias) matrix.bias += std::ptrdiff_t{expert} * matrix.bias_stride();
  return matrix;
}

template <class F, class Element>
void pack_part(const Matrix& matrix, const MatrixPart& part, Worker& worker) {
  const int width = outputs_per_panel(matrix), first_panel = part.first_output / width;
  const int end_output = part.first_output + part.rows;
  const Range mine = worker.part(divide_up(end_output, width) - first_panel);
  for (int panel = first_panel + mine.begin; panel < first_panel + mine.end; ++panel) {
    const int begin = larger(panel * width, part.first_output), end = smaller((panel + 1) * width, end_output);
    typename F::Weights* weights = panel_weights<F>(matrix, panel);
    for (int k = 0; k < matrix.inputs; k += kGroup, ++weights) {
      for (int output = begin; output < end; ++output) {
        const Element* from =
            static_cast<const Element*>(part.data) + std::ptrdiff_t{output - part.first_output} * matrix.inputs + k;
        Element padded[kGroup];
        if (matrix.inputs - k < kGroup) {
          for (int i = 0; i < kGroup; ++i) padded[i] = k + i < matrix.inputs ? from[i] : Element{};
          from = padded;
        }
        Group group;
        for (int v = 0; v < kGroupVectors; ++v) group[v] = load(from + v * kLanes);
        weights->assign(output - panel * width + (part.is_up ? width : 0), group);
      }
    }
  }
}

inline void pack(const Matrix& whole, const MatrixPart& part, Worker& worker) {
  const Matrix matrix = expert_of(whole, part.expert);
  with_format(matrix.format, [&]<class F>(F) {
    with_element(part.format, [&]<class Element>(Element) { pack_part<F, Element>(matrix, part, worker); });
  });
}

inline void embed(const Matrix& table, const Row* rows, int count, Activations out, Worker& worker) {
  with_format(table.format, [&]<class F>(F) {
    const int groups = group_count(table);
    const Range mine = worker.part(count * groups);
    for (int item = mine.begin; item < mine.end; ++item) {
      const int row = item / groups, group = item % groups, token = rows[row].token;
      panel_weights<F>(table, token / kPanel)[group].extract(token % kPanel, out.row(row) + group * kGroup);
    }
  });
  worker.barrier();
}

}  // namespace sooner::SOONER_VARIANT
