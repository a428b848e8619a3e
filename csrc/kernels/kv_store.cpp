#include "kv_store.h"

#include <algorithm>
#include <cstring>

#include "require.h"

namespace sooner {
namespace {

template <class Element>
void move_slot(const KvLayout& cache, int layer, int head, int source, int target) {
  const int from = source % kPageTokens, to = target % kPageTokens, width = cache.value_width();
  const Element* source_keys = cache.keys<Element>(source / kPageTokens, layer, head);
  Element* target_keys = cache.keys<Element>(target / kPageTokens, layer, head);
  for (int d = 0; d < cache.head_dim; ++d) target_keys[d * kPageTokens + to] = source_keys[d * kPageTokens + from];
  std::memmove(cache.values<Element>(target / kPageTokens, layer, head) + to * width,
               cache.values<Element>(source / kPageTokens, layer, head) + from * width, width * sizeof(Element));
}

}  // namespace

KvStore::KvStore(Format format, int layers, int heads, int head_dim)
    : layout_{format, layers, heads, head_dim, nullptr} {
  require(!is_quantised(format), "the KV cache needs a floating-point format");
  for (const int size : {layers, heads, head_dim}) require(size > 0 && size <= 4096, "a KV dimension is out of range");
  require(head_dim % 2 == 0, "RoPE needs an even head size");
}

void KvStore::attach(std::byte* memory, std::size_t bytes) {
  require(reinterpret_cast<std::uintptr_t>(memory) % 64 == 0, "KV memory must be aligned to 64 bytes");
  layout_.data = memory;
  page_count_ = int(std::min<std::size_t>(bytes / layout_.page_bytes(), kMaxDimension));
}

void KvStore::move(const std::vector<std::int32_t>& sources, const std::vector<std::int32_t>& targets, int threads) {
  require_threads(threads);
  require(sources.size() == targets.size(), "each source slot needs a target");
  for (const auto* slots : {&sources, &targets}) {
    for (const int slot : *slots) require(slot >= 0 && slot < page_count_ * kPageTokens, "a slot is outside the cache");
  }
  const auto move = layout_.element_bytes() == 2 ? move_slot<std::uint16_t> : move_slot<std::uint32_t>;
  run_team(threads, [&](Worker& worker) {
    const Range mine = worker.part(layout_.layers * layout_.heads);
    for (int item = mine.begin; item < mine.end; ++item) {
      for (std::size_t i = 0; i < sources.size(); ++i) {
        move(layout_, item / layout_.heads, item % layout_.heads, sources[i], targets[i]);
      }
    }
  });
}

}  // namespace sooner
