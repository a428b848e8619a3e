// Packing checkpoint tensors into panels, and reading embedding rows back out of them.
#pragma once

#include "block_formats.h"
#include "rotated_formats.h"

namespace sooner::SOONER_VARIANT {

template <class Body>
SOONER_INLINE void with_format(const Matrix& matrix, Body body) {
  switch (matrix.format) {
    case Format::float32: return body(PlainFormat<float>{});
    case Format::float16: return body(PlainFormat<Float16>{});
    case Format::bfloat16: return body(FastBfloat16Format{});
    case Format::exact_bfloat16: return body(Bfloat16Format<true>{});
    case Format::int16: return body(RotatedFormat<std::int16_t>{});
    case Format::int8: return body(RotatedFormat<std::int8_t>{});
    case Format::int4: return body(Int4Format{});
    case Format::mixed: return;
    case Format::blocks: break;
  }
  switch (matrix.layout->codes) {
    case Codes::bits4: return body(CodeFormat<Codes::bits4>{});
    case Codes::bits5: return body(CodeFormat<Codes::bits5>{});
    case Codes::bits6: return body(CodeFormat<Codes::bits6>{});
    case Codes::bits8: return body(CodeFormat<Codes::bits8>{});
    case Codes::table4: return body(CodeFormat<Codes::table4>{});
    case Codes::small2: return body(CodeFormat<Codes::small2>{});
    case Codes::small3: return body(CodeFormat<Codes::small3>{});
    case Codes::small4: return body(CodeFormat<Codes::small4>{});
    case Codes::fp8: return body(CodeFormat<Codes::fp8>{});
  }
}

inline int outputs_per_panel(const Matrix& matrix) { return matrix.gated() ? kPanel / 2 : kPanel; }
inline int panel_count(const Matrix& matrix) {
  if (!matrix.bands) return divide_up(matrix.outputs, outputs_per_panel(matrix));
  int count = 0;
  for (int band = 0; band < (matrix.gated() ? 1 : matrix.band_count); ++band) {
    count += divide_up(matrix.bands[band].outputs, kPanel);
  }
  return count;
}

struct BandPanel {
  int band, panel;
};

inline BandPanel place_of(const Matrix& matrix, int panel) {
  int band = 0;
  for (; band + 1 < matrix.band_count && panel >= panel_count(matrix.bands[band]); ++band) {
    panel -= panel_count(matrix.bands[band]);
  }
  return {band, panel};
}

inline int group_count(const Matrix& matrix) { return divide_up(matrix.inputs, kGroup); }

template <class F>
typename F::Weights* panel_weights(const Matrix& matrix, int panel) {
  return reinterpret_cast<typename F::Weights*>(matrix.panels) + std::ptrdiff_t{panel} * group_count(matrix);
}

// The chunk that begins with group `g`.
template <class F>
PanelWords* chunk_lines(const Matrix& matrix, int panel, int g) {
  return reinterpret_cast<PanelWords*>(matrix.panels + panel * F::panel_bytes(group_count(matrix)) + F::panel_bytes(g));
}

[[gnu::noinline]] inline std::size_t panel_bytes(const Matrix& matrix) {
  if (matrix.layout) return matrix.layout->column_bytes(group_count(matrix)) * kPanel;
  std::size_t bytes = 0;
  with_format(matrix, [&]<class F>(F) {
    if constexpr (kIsRotated<F>) bytes = F::panel_bytes(group_count(matrix));
    else bytes = sizeof(typename F::Weights) * group_count(matrix);
  });
  return bytes;
}

inline std::size_t expert_bytes(const Matrix& matrix) { return panel_bytes(matrix) * panel_count(matrix); }

inline std::size_t packed_bytes(const Matrix& matrix) { return expert_bytes(matrix) * matrix.experts; }

inline Matrix expert_of(Matrix matrix, int expert) {
  if (expert == 0) return matrix;
  matrix.panels += expert * expert_bytes(matrix);
  if (matrix.bias) matrix.bias += std::ptrdiff_t{expert} * matrix.bias_stride();
  return matrix;
}

// The one that begins with group `g`.
[[gnu::noinline]] inline Chunk chunk_of(const Matrix& matrix, int panel, int g) {
  const std::byte* data = matrix.panels + panel * panel_bytes(matrix) + matrix.layout->column_bytes(g) * kPanel;
  return {*matrix.layout, data, smaller(kChunkGroups, group_count(matrix) - g)};
}

// Up to a chunk of a row, from group `g` on, padded with zeros.
template <class Element>
[[gnu::noinline]] void load_chunk(const Element* row, int width, int g, Floats* vectors) {
  const int count = smaller(width - g * kGroup, kChunkGroups * kGroup);
  const Element* from = row + g * kGroup;
  if (count == kChunkGroups * kGroup) {
    SOONER_UNROLL for (int v = 0; v < kChunkGroups * kGroupVectors; ++v) vectors[v] = load(from + v * kLanes);
    return;
  }
  Element padded[kChunkGroups * kGroup];
  std::memset(padded + count, 0, -count % unsigned{kGroup} * sizeof *from);
  std::memcpy(padded, from, count * sizeof *from);
  for (int v = 0; v < divide_up(count, kGroup) * kGroupVectors; ++v) vectors[v] = load(padded + v * kLanes);
}

SOONER_INLINE const Group& group_at(const Floats* vectors, int g) {
  return *reinterpret_cast<const Group*>(vectors + g * kGroupVectors);
}

template <class F>
[[gnu::noinline]] void pack_panel(const Matrix& matrix, const MatrixPart& part, int panel) {
  const int width = outputs_per_panel(matrix);
  const int begin = larger(panel * width, part.first_output);
  const int end = smaller((panel + 1) * width, part.first_output + part.rows);
  for (int g = 0; g < group_count(matrix); g += kChunkGroups) {
    const int groups = smaller(kChunkGroups, group_count(matrix) - g);
    for (int output = begin; output < end; ++output) {
      const int column = output - panel * width + (part.is_up ? width : 0);
      Floats vectors[kChunkGroups * kGroupVectors];
      with_element(part.format, [&]<class Element>(Element) {
        const std::ptrdiff_t first = std::ptrdiff_t{output - part.first_output} * matrix.inputs;
        load_chunk(static_cast<const Element*>(part.data) + first, matrix.inputs, g, vectors);
      });
      if constexpr (kIsRotated<F>) {
        F::assign_column(chunk_lines<F>(matrix, panel, g), column, vectors, groups);
      } else {
        for (int own = 0; own < groups; ++own) panel_weights<F>(matrix, panel)[g + own].assign(column, group_at(vectors, own));
      }
    }
  }
}

inline void pack(const Matrix& whole, const MatrixPart& part, Work& work) {
  const Matrix matrix = expert_of(whole, part.expert);
  const int width = outputs_per_panel(matrix), first_panel = part.first_output / width;
  work.each(divide_up(part.first_output + part.rows, width) - first_panel, [=](int item, int) {
    with_format(matrix, [&]<class F>(F) {
      if constexpr (!kHasCodes<F>) pack_panel<F>(matrix, part, first_panel + item);
    });
  });
}

inline void embed(const Matrix& table, const Row* rows, int count, Activations out, Work& work) {
  const int chunks = divide_up(group_count(table), kChunkGroups);
  work.split(count * chunks, [=](Range items, int) {
    for (int item = items.begin; item < items.end; ++item) {
      const int g = item % chunks * kChunkGroups, groups = smaller(kChunkGroups, group_count(table) - g);
      const int token = rows[item / chunks].token, panel = token / kPanel, column = token % kPanel;
      float* to = out.row(item / chunks) + g * kGroup;
      with_format(table, [&]<class F>(F) {
        if constexpr (kHasCodes<F>) {
          extract<F>(chunk_of(table, panel, g), column, to);
        } else if constexpr (kIsRotated<F>) {
          F::extract_column(chunk_lines<F>(table, panel, g), column, groups, to);
        } else {
          for (int own = 0; own < groups; ++own) panel_weights<F>(table, panel)[g + own].extract(column, to + own * kGroup);
        }
      });
    }
  });
}

}  // namespace sooner::SOONER_VARIANT
