// The Python face of packed matrices and their layouts.
#include <algorithm>
#include <bit>

#include "bindings.h"
#include "repack.h"

namespace sooner {
namespace {

using ByteArray = nb::ndarray<const std::uint8_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

int to_shift(unsigned span) {
  require(std::has_single_bit(span), "a plane has the wrong span");
  return std::countr_zero(span);
}

void bind_layout(nb::module_& module) {
  nb::enum_<Codes>(module, "Codes")
      .value("bits4", Codes::bits4)
      .value("bits5", Codes::bits5)
      .value("bits6", Codes::bits6)
      .value("bits8", Codes::bits8)
      .value("table4", Codes::table4)
      .value("small2", Codes::small2)
      .value("small3", Codes::small3)
      .value("small4", Codes::small4)
      .value("fp8", Codes::fp8);
  nb::enum_<Entry>(module, "Entry")
      .value("none", Entry::none)
      .value("int8", Entry::int8)
      .value("exponent", Entry::exponent)
      .value("float16", Entry::float16)
      .value("bfloat16", Entry::bfloat16)
      .value("float32", Entry::float32);
  nb::enum_<Source>(module, "Source")
      .value("planes", Source::planes)
      .value("Q8_0", Source::Q8_0)
      .value("Q4_0", Source::Q4_0)
      .value("Q4_1", Source::Q4_1)
      .value("Q5_0", Source::Q5_0)
      .value("Q5_1", Source::Q5_1)
      .value("Q4_K", Source::Q4_K)
      .value("Q5_K", Source::Q5_K)
      .value("Q6_K", Source::Q6_K)
      .value("IQ4_NL", Source::IQ4_NL)
      .value("IQ4_XS", Source::IQ4_XS)
      .value("MXFP4", Source::MXFP4);
  nb::class_<BlockLayout>(module, "BlockLayout")
      .def("__init__", [](BlockLayout* self, Codes codes, const std::array<std::pair<Entry, unsigned>, kPlanes>& planes,
                          const std::vector<std::int8_t>& table) {
        require(table.size() == (has_table(codes) ? 1u << bits_of(codes) : 0), "the table has the wrong length");
        BlockLayout layout{codes, {}, {}};
        for (int name = 0; name < kPlanes; ++name) {
          layout.planes[name] = {planes[name].first, to_shift(planes[name].second)};
        }
        std::ranges::copy(table, layout.table);
        require_layout(layout);
        new (self) BlockLayout(layout);
      });
}

void bind_matrix(nb::module_& module) {
  nb::class_<PackedMatrix>(module, "Matrix")
      .def(nb::init<const Kernels&, Format, int, int, GateFields, int>())
      .def(nb::init<const Kernels&, const BlockLayout&, int, int, GateFields, int>())
      .def(nb::init<const Kernels&, const std::vector<PackedMatrix*>&, int, int, GateFields, int>())
      .def_prop_ro("bytes", &PackedMatrix::bytes)
      .def_prop_ro("outputs", [](const PackedMatrix& self) { return self.matrix.outputs; })
      .def_prop_ro("inputs", [](const PackedMatrix& self) { return self.matrix.inputs; })
      .def(
          "attach",
          [](PackedMatrix& self, Vector<std::uint8_t> memory, const std::vector<float>& bias) {
            Matrix& matrix = self.matrix;
            const std::size_t parts = matrix.experts * (1 + matrix.gated()), padded = round_up(matrix.outputs, kGroup);
            require(!matrix.panels && !matrix.bands, "the matrix already has memory");
            require(memory.size() >= self.bytes(), "the memory is too small for the matrix");
            require(reinterpret_cast<std::uintptr_t>(memory.data()) % 64 == 0,
                    "the memory must be aligned to 64 bytes");
            require(bias.empty() || bias.size() == parts * matrix.outputs, "the bias has the wrong length");
            self.memory = memory;
            matrix.panels = reinterpret_cast<std::byte*>(memory.data());
            if (bias.empty()) return;
            self.bias.assign(parts * padded, 0.0f);
            for (std::size_t part = 0; part < parts; ++part) {
              std::copy_n(&bias[part * matrix.outputs], matrix.outputs, &self.bias[part * padded]);
            }
            matrix.bias = self.bias.data();
          },
          "memory"_a.noconvert(), "bias"_a)
      .def(
          "pack",
          [](PackedMatrix& self, ByteArray rows, Format format, int expert, int first_output, bool is_up, int threads) {
            const Matrix& matrix = self.for_rows(rows.shape(0), expert, first_output, is_up);
            const std::size_t element_bytes = format == Format::float32 ? 4 : 2;
            require_threads(threads);
            require(!is_quantised(format), "the rows must be floating-point");
            require(rows.shape(1) == matrix.inputs * element_bytes, "the rows have the wrong width");
            require(!matrix.layout, "the matrix takes quantised rows");
            const MatrixPart part{format, rows.data(), int(rows.shape(0)), expert, first_output, is_up};
            const nb::gil_scoped_release release;
            Work work(threads);
            self.kernels->pack(matrix, part, work);
            work.run();
          },
          "rows"_a.noconvert(), "format"_a, "expert"_a, "first_output"_a, "is_up"_a, "threads"_a)
      .def("repack", [](PackedMatrix& self, Source source, ByteArray codes,
                        const std::array<std::optional<std::pair<ByteArray, unsigned>>, kPlanes>& planes,
                        Vector<const std::int64_t> groups, int expert, int first_output, bool is_up, int threads) {
        const Matrix& matrix = self.for_rows(codes.shape(0), expert, first_output, is_up);
        const std::vector<std::int64_t> own(groups.data(), groups.data() + groups.size());  // No thread can change it.
        const int rows = int(codes.shape(0));
        BlockRows part{source, {codes.data(), codes.shape(1)}, {}, own, rows, expert, first_output, is_up};
        for (int name = 0; name < kPlanes; ++name) {
          if (!planes[name]) continue;
          const auto& [array, span] = *planes[name];
          require(array.shape(0) == codes.shape(0), "a plane has the wrong height");
          part.planes[name] = {{array.data(), array.shape(1)}, to_shift(span)};
        }
        require_threads(threads);
        require_readable(matrix, part);
        const nb::gil_scoped_release release;
        Work work(threads);
        repack(matrix, self.kernels->panel, part, work);
        work.run();
      });
}

}  // namespace

void bind_matrices(nb::module_& module) {
  bind_layout(module);
  bind_matrix(module);
}

}  // namespace sooner
