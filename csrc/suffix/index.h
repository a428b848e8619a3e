#pragma once

#include <optional>
#include <unordered_map>

#include "own_text.h"
#include "shared_text.h"
#include "tree_builder.h"
#include "worker.h"

namespace sooner::suffix {

struct StartOptions {
  uint64_t partition = 0;
  bool is_lazy = false;       // Leave the request's own text unindexed until it has been drafted for.
  bool is_removable = false;  // Allow forget().
};

struct DraftQuery {
  std::vector<int64_t> ids;
  std::vector<DraftLimits> limits;
  // Output to append first. Each request sees its own at once; indexing and sharing it are queued afterwards.
  std::optional<Sequences> new_tokens;
  // Texts to continue in place of the requests' own. Nothing is learned from such drafts.
  std::optional<Sequences> contexts;
};

// All requests and what they share. Any thread may call any method; calls take effect in the order made.
// Malformed arguments throw std::invalid_argument and change nothing. Ids are not negative and never reused.
class Index {
 public:
  static constexpr int32_t kMaxNodes = 1 << 16;

  explicit Index(size_t max_shared_tokens);

  // Until this is called, and after close(), updates are finished before they return.
  void run_in_background() { worker_.open(); }

  // Updates, which are queued.
  void start(int64_t id, std::vector<Token> prompt, StartOptions options);
  void extend(std::vector<int64_t> ids, Sequences tokens);
  void stop(int64_t id);
  void forget(int64_t id);
  void add_responses(Responses responses);

  // These first finish the updates queued before them.
  Drafts draft(DraftQuery query);
  Responses responses();
  size_t shared_tokens();
  void flush() { worker_.pause().unlock(); }
  void close() { worker_.close(); }

 private:
  struct Request {
    OwnText text;
    size_t prompt_length;
    size_t shared_length;  // How far into the text sharing has come.
    SharedText::Writer writer;
    Forecast forecast;
    bool is_lazy;
    bool is_shared = true;
  };

  Request& request(int64_t id);
  std::shared_ptr<Calibration> calibration(uint64_t partition);
  void share(Request& request);
  void catch_up(Request& request);

  std::unordered_map<int64_t, Request> requests_;
  std::unordered_map<uint64_t, std::shared_ptr<Calibration>> calibrations_;  // By partition.
  SharedText shared_;
  TreeBuilder builder_;
  Worker worker_;  // Last, so that its thread ends before the rest is destroyed.
};

}  // namespace sooner::suffix
