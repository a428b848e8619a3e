// Moves quantised rows into a matrix's panels, bit for bit.
#pragma once

#include <span>

#include "block_layout.h"

namespace sooner {

// Planes, or one of the GGUF types that are common enough to be read in place.
enum class Source { planes, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS, MXFP4 };

struct ByteRows {
  const std::uint8_t* data;
  std::size_t row_bytes;
};

struct PlaneRows : ByteRows {
  int shift;
};

struct BlockRows {
  Source source;
  ByteRows codes;                        // a GGUF type's blocks, or a byte for each code
  PlaneRows planes[kPlanes];             // of the matrix's types
  std::span<const std::int64_t> groups;  // the stored group that each of the matrix's comes from
  int rows, expert, first_output;
  bool is_up;
};

// These raise ValueError for whatever the kernels could not take.
void require_layout(const BlockLayout& layout);
void require_readable(const Matrix& matrix, const BlockRows& part);

void repack(const Matrix& matrix, PanelShape panel, const BlockRows& part, Work& work);

}  // namespace sooner
