#include "index.h"

#include <stdexcept>
#include <string>

namespace sooner::suffix {

namespace {

constexpr int64_t kNoOwner = -1;
constexpr size_t kMaxCalibrations = 1024;

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

void check_tokens(Tokens tokens) {
  require(std::ranges::all_of(tokens, [](Token token) { return token >= 0; }), "token ids must not be negative");
}

void check_sequences(const Sequences& sequences, size_t count) {
  const auto& [tokens, offsets] = sequences;
  require(offsets.size() == count + 1, "there must be one more offset than there are sequences");
  require(offsets.front() == 0 && offsets.back() == std::ssize(tokens) && std::ranges::is_sorted(offsets),
          "offsets must rise from 0 to the number of tokens");
  check_tokens(tokens);
}

void check_query(const DraftQuery& query) {
  require(query.limits.size() == query.ids.size(), "each request needs its limits");
  for (const DraftLimits& limits : query.limits) {
    require(limits.max_nodes >= 0 && limits.max_nodes <= Index::kMaxNodes, "max_nodes must be from 0 to 65536");
    require(limits.max_depth >= 0, "max_depth must not be negative");
    require(limits.min_prob >= 0, "min_prob must be a number of at least 0");
    require(limits.node_cost >= 0 && limits.node_cost <= 1, "node_cost must be from 0 to 1");
  }
  if (query.new_tokens) check_sequences(*query.new_tokens, query.ids.size());
  if (query.contexts) check_sequences(*query.contexts, query.ids.size());
}

}  // namespace

Index::Index(size_t max_shared_tokens) : shared_(max_shared_tokens) {
  require(max_shared_tokens <= ChainTable::kMaxSize, "max_tokens must be at most 2^30");
}

void Index::start(int64_t id, std::vector<Token> prompt, StartOptions options) {
  require(id >= 0, "request ids must not be negative");
  check_tokens(prompt);
  const size_t length = prompt.size();
  worker_.submit(
      [this, id, options, length, prompt = std::move(prompt)] {
        const SharedText::Writer writer{id, options.partition, options.is_removable};
        Request started{{}, length, length, writer, Forecast(calibration(options.partition)), options.is_lazy};
        const auto [entry, is_new] = requests_.try_emplace(id, std::move(started));
        require(is_new, "a request was started twice");
        entry->second.text.append(prompt);
        catch_up(entry->second);
      },
      length);
}

void Index::extend(std::vector<int64_t> ids, Sequences tokens) {
  check_sequences(tokens, ids.size());
  const size_t count = tokens.tokens.size();
  worker_.submit(
      [this, ids = std::move(ids), tokens = std::move(tokens)] {
        for (size_t i = 0; i < ids.size(); ++i) {
          Request& extended = request(ids[i]);
          extended.text.append(tokens[i]);
          catch_up(extended);
        }
      },
      count);
}

void Index::stop(int64_t id) {
  worker_.submit(
      [this, id] {
        Request& stopped = request(id);
        stopped.forecast.settle(stopped.text.tokens(), true);
        share(stopped);
        shared_.finish(stopped.writer);
        requests_.erase(id);
      },
      0);
}

void Index::forget(int64_t id) {
  worker_.submit(
      [this, id] {
        if (const auto entry = requests_.find(id); entry != requests_.end()) entry->second.is_shared = false;
        shared_.forget(id);
      },
      0);
}

void Index::add_responses(Responses responses) {
  check_sequences(responses.sequences, responses.partitions.size());
  const size_t count = responses.sequences.tokens.size();
  worker_.submit(
      [this, responses = std::move(responses)] {
        for (size_t i = 0; i < responses.partitions.size(); ++i) {
          SharedText::Writer writer{kNoOwner, responses.partitions[i]};
          shared_.append(writer, responses.sequences[i]);
          shared_.finish(writer);
        }
      },
      count);
}

Drafts Index::draft(DraftQuery query) {
  check_query(query);
  std::unique_lock paused = worker_.pause();
  std::vector<Request*> askers;
  for (const int64_t id : query.ids) askers.push_back(&request(id));

  Drafts drafts;
  bool is_behind = false;
  for (size_t i = 0; i < askers.size(); ++i) {
    Request& asker = *askers[i];
    if (query.new_tokens) asker.text.append((*query.new_tokens)[i]);
    asker.is_lazy = false;
    is_behind |= !asker.text.is_indexed();
    asker.forecast.settle(asker.text.tokens(), false);

    const auto find = [&](Tokens context, size_t guessed, std::vector<Occurrence>& found) {
      asker.text.find(context, found);
      shared_.find(context, asker.text.tokens().size() - asker.prompt_length + guessed, asker.writer, found);
      if (guessed == 0 && !query.contexts) asker.text.track_copy(found);
    };
    const Tokens context = query.contexts ? (*query.contexts)[i] : asker.text.tokens();
    builder_.add_tree(context, std::cref(find), query.limits[i], asker.forecast, drafts);
    if (query.contexts) asker.forecast.discard();
  }
  paused.unlock();

  if (is_behind) {
    worker_.submit(
        [this, ids = std::move(query.ids)] {
          for (const int64_t id : ids) {
            // Another thread may have stopped the request since.
            if (const auto entry = requests_.find(id); entry != requests_.end()) catch_up(entry->second);
          }
        },
        0);
  }
  return drafts;
}

Responses Index::responses() {
  const std::unique_lock paused = worker_.pause();
  return shared_.responses();
}

size_t Index::shared_tokens() {
  const std::unique_lock paused = worker_.pause();
  return shared_.size();
}

Index::Request& Index::request(int64_t id) {
  const auto entry = requests_.find(id);
  if (entry == requests_.end()) throw std::invalid_argument("request " + std::to_string(id) + " is not active");
  return entry->second;
}

std::shared_ptr<Calibration> Index::calibration(uint64_t partition) {
  // What is learned says something about the text, so it goes no further than the text does.
  if (!shared_.is_enabled()) return std::make_shared<Calibration>();
  if (const auto entry = calibrations_.find(partition); entry != calibrations_.end()) return entry->second;
  if (calibrations_.size() >= kMaxCalibrations) {
    std::erase_if(calibrations_, [](const auto& entry) { return entry.second.use_count() == 1; });
  }
  return calibrations_[partition] = std::make_shared<Calibration>();
}

void Index::share(Request& request) {
  const Tokens text = request.text.tokens();
  if (request.is_shared) shared_.append(request.writer, text.subspan(request.shared_length));
  request.shared_length = text.size();
}

void Index::catch_up(Request& request) {
  if (!request.is_lazy) request.text.index_new_tokens();
  share(request);
}

}  // namespace sooner::suffix
