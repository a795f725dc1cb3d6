#include "races.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>
#include <torch/library.h>

#include <atomic>
#include <map>
#include <mutex>
#include <set>

#include "device.h"
#include "memory.h"

// From Python's stable ABI, so that the build needs none of its headers.
extern "C" {
int PyGILState_Ensure();
void PyGILState_Release(int);
void PyErr_Fetch(void**, void**, void**);
void PyErr_Restore(void*, void*, void*);
}

namespace sim::races {
namespace {

// The bytes of a block that a tensor covers.
class Region {
 public:
  explicit Region(const at::Tensor& tensor)
      : begin_(tensor.storage_offset() * tensor.itemsize()),
        end_(at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(),
                                              tensor.storage_offset())),
        run_(end_ - begin_) {
    if (!tensor.is_non_overlapping_and_dense()) {
      run_ = tensor.itemsize();
      for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
        steps_.emplace_back(tensor.size(dim), tensor.stride(dim) * run_);
      }
    }
  }

  bool covers(const Region& other) const {
    return steps_.empty() && begin_ <= other.begin_ && other.end_ <= end_;
  }

  bool overlaps(const Region& other) const {
    if (end_ <= other.begin_ || other.end_ <= begin_) {
      return false;
    }
    // Strided tensors may interleave without sharing a byte.
    std::vector<bool> mine(std::max(end_, other.end_));
    bool shared = false;
    visit(0, begin_, [&](size_t byte) { mine[byte] = true; });
    other.visit(0, other.begin_, [&](size_t byte) { shared |= mine[byte]; });
    return shared;
  }

 private:
  template <typename Function>
  void visit(size_t dim, size_t start, const Function& function) const {
    if (dim == steps_.size()) {
      for (size_t byte = start; byte < start + run_; ++byte) {
        function(byte);
      }
      return;
    }
    for (size_t i = 0; i < steps_[dim].first; ++i) {
      visit(dim + 1, start + i * steps_[dim].second, function);
    }
  }

  size_t begin_, end_, run_;
  std::vector<std::pair<size_t, size_t>> steps_; // count and bytes; none if the tensor is dense
};

struct Issued {
  std::string name;
  int64_t site;
  Position position;
  Clock clock;
};

struct Use {
  size_t operation;
  Access access;
  Region region;
};

// The last use, on one stream, of memory that has since been freed.
struct Ghost {
  size_t operation;
  int64_t freed_at;
};
using Ghosts = std::map<Track, Ghost>;

// CUDA's allocator hands freed memory straight to the next allocation on the stream that it was
// allocated on. So a new block inherits the unfinished uses of all that this stream has freed.
struct Tracked {
  std::optional<Track> home; // none if it is pinned, or older than the check
  std::vector<Use> uses;
  std::set<Track> recorded;
  Ghosts inherited;
};

struct Check {
  Order order;
  std::vector<Issued> operations;
  std::unordered_map<const void*, Tracked> blocks;
  std::map<Track, Ghosts> freed;
  std::vector<int64_t> findings; // kind, earlier operation, later operation, site of the free
};

enum Kind : int64_t { kReadAfterWrite, kWriteAfterRead, kWriteAfterWrite, kReuse };
constexpr int64_t kNoSite = -1;
constexpr Track kHost = std::numeric_limits<Track>::max();

std::mutex check_mutex;
std::atomic<bool> checking{false};
uint64_t check_number = 0;
Check& check = *new Check(); // never destroyed: tensors may be freed while the process exits
at::CallbackHandle observer = 0;
int64_t (*find_site)() = nullptr;

thread_local int open_operations = 0;
thread_local std::string current_operator;

// Runs Python, which may free tensors, so the lock must not be held.
int64_t call_site() {
  const int state = PyGILState_Ensure();
  void *type, *value, *traceback; // memory is also freed while an exception unwinds
  PyErr_Fetch(&type, &value, &traceback);
  const int64_t site = find_site();
  PyErr_Restore(type, value, traceback);
  PyGILState_Release(state);
  return site;
}

Position position_of(size_t operation) {
  return check.operations[operation].position;
}

// Compares an access with those that came before it, and adds it to them.
void add_use(const at::Tensor& tensor, Access access, size_t operation) {
  Tracked& block = check.blocks[tensor.storage().data()];
  const Clock& clock = check.operations[operation].clock;
  const auto report = [&](Kind kind, size_t earlier, int64_t freed_at) {
    check.findings.insert(check.findings.end(), {kind, static_cast<int64_t>(earlier),
                                                 static_cast<int64_t>(operation), freed_at});
  };
  if (access == Access::kWrite) {
    for (const auto& [track, ghost] : block.inherited) {
      if (!clock.knows(position_of(ghost.operation))) {
        report(kReuse, ghost.operation, ghost.freed_at);
      }
    }
  }
  const Use use{operation, access, Region(tensor)};
  std::erase_if(block.uses, [&](const Use& earlier) {
    const bool wrote = earlier.access == Access::kWrite, writes = access == Access::kWrite;
    const Position position = position_of(earlier.operation);
    if (clock.knows(position)) {
      // Whatever would race with the earlier use races with this one too.
      return check.order.host.knows(position) ||
             ((writes || !wrote) && use.region.covers(earlier.region));
    }
    if ((wrote || writes) && use.region.overlaps(earlier.region)) {
      report(!writes ? kReadAfterWrite : wrote ? kWriteAfterWrite : kWriteAfterRead,
             earlier.operation, kNoSite);
    }
    return false;
  });
  if (position_of(operation).track != kHost) { // the host's own access is over when it returns
    block.uses.push_back(use);
  }
}

// The uses of a block that may still run when its home stream reuses it.
std::vector<size_t> unfinished_uses(const Tracked& block) {
  Clock waited = check.order.host;
  for (const Track track : block.recorded) {
    waited.learn(check.order.clock_of(track));
  }
  std::vector<size_t> operations;
  for (const Use& use : block.uses) {
    if (!waited.knows(position_of(use.operation))) {
      operations.push_back(use.operation);
    }
  }
  return operations;
}

// Views and composite operators touch no memory themselves.
bool touches_memory(const c10::OperatorHandle& op) {
  static const std::set<std::string> metadata{"aten::set_", "aten::resize_", "aten::is_set_to"};
  const auto& returns = op.schema().returns();
  const c10::AliasInfo* alias = returns.empty() ? nullptr : returns[0].alias_info();
  return (alias == nullptr || alias->isWrite()) && !metadata.contains(op.schema().name()) &&
         (op.hasKernelForDispatchKey(c10::DispatchKey::CPU) || op.schema().name() == "aten::copy_");
}

// Sees every operator: to name the operations, and for the CPU's accesses to pinned memory.
std::unique_ptr<at::ObserverContext> observe(const at::RecordFunction& call) {
  if (open_operations > 0 || !checking) {
    return nullptr;
  }
  current_operator = call.name();
  std::vector<size_t> pinned;
  const auto inputs = call.inputs();
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!inputs[i].isTensor() || !inputs[i].toTensor().defined()) {
      continue;
    }
    const at::Tensor& tensor = inputs[i].toTensor();
    if (!tensor.is_cpu() || tensor.key_set().has_any(c10::python_ks)) {
      return nullptr;
    }
    if (tensor.has_storage() && tensor.numel() > 0 && is_pinned(tensor.storage().data())) {
      pinned.push_back(i);
    }
  }
  const auto name = pinned.empty() ? std::nullopt : call.operator_name();
  const auto op = name ? c10::Dispatcher::singleton().findSchema(*name) : std::nullopt;
  if (op && touches_memory(*op)) {
    const int64_t site = call_site();
    const std::lock_guard lock(check_mutex);
    check.operations.push_back({call.name(), site, {kHost, 1}, check.order.host});
    for (const size_t i : pinned) {
      const c10::AliasInfo* alias = op->schema().arguments()[i].alias_info();
      add_use(inputs[i].toTensor(), alias && alias->isWrite() ? Access::kWrite : Access::kRead,
              check.operations.size() - 1);
    }
  }
  return nullptr;
}

void start_check(int64_t site_finder) {
  const std::lock_guard lock(check_mutex);
  TORCH_CHECK(!checking, "a race check is already running");
  check = Check();
  ++check_number;
  find_site = reinterpret_cast<int64_t (*)()>(site_finder);
  observer = at::addGlobalCallback(
      at::RecordFunctionCallback(&observe).needsInputs(true).scopes({at::RecordScope::FUNCTION}));
  checking = true;
}

std::vector<int64_t> stop_check() {
  const std::lock_guard lock(check_mutex);
  checking = false;
  at::removeCallback(observer);
  return check.findings;
}

// The name, call site and stream of each operation. The host's stream is -1.
std::tuple<std::vector<std::string>, std::vector<int64_t>, std::vector<int64_t>> operations() {
  const std::lock_guard lock(check_mutex);
  std::vector<std::string> names;
  std::vector<int64_t> sites, streams;
  for (const auto& [name, site, position, clock] : check.operations) {
    names.push_back(name);
    sites.push_back(site);
    streams.push_back(position.track == kHost ? -1 : check.order.stream_of(position.track).id());
  }
  return {names, sites, streams};
}

bool happens_before(int64_t earlier, int64_t later) {
  const std::lock_guard lock(check_mutex);
  const Position position = check.operations.at(earlier).position;
  return position.track == kHost ? earlier < later : check.operations.at(later).clock.knows(position);
}

} // namespace

bool is_checking() {
  return checking;
}

Moment moment_of(c10::Stream stream) {
  if (!checking) {
    return {};
  }
  const std::lock_guard lock(check_mutex);
  return {check_number, check.order.clock_of(check.order.track_of(stream))};
}

void stream_learns(c10::Stream stream, const Moment& moment) {
  const std::lock_guard lock(check_mutex);
  if (checking && moment.check == check_number) {
    check.order.clock_of(check.order.track_of(stream)).learn(moment.clock);
  }
}

void host_learns(const Moment& moment) {
  const std::lock_guard lock(check_mutex);
  if (checking && moment.check == check_number) {
    check.order.host.learn(moment.clock);
  }
}

void host_learns(c10::Device device) {
  const std::lock_guard lock(check_mutex);
  if (checking) {
    check.order.host_learns(device);
  }
}

void allocated(const void* block, c10::Device device) {
  if (checking) {
    const std::lock_guard lock(check_mutex);
    const Track home = check.order.track_of(current_stream(device));
    check.blocks[block] = {home, {}, {}, check.freed[home]};
  }
}

void used_on(const void* block, c10::Stream stream) {
  if (checking) {
    const std::lock_guard lock(check_mutex);
    check.blocks[block].recorded.insert(check.order.track_of(stream));
  }
}

void freed(const void* address) {
  if (!checking) {
    return;
  }
  std::unique_lock lock(check_mutex);
  const auto block = check.blocks.extract(address);
  if (block.empty() || !block.mapped().home) {
    return;
  }
  const Track home = *block.mapped().home;
  const std::vector<size_t> unfinished = unfinished_uses(block.mapped());
  int64_t site = kNoSite;
  if (std::ranges::any_of(unfinished, [&](size_t op) { return position_of(op).track != home; })) {
    lock.unlock();
    site = call_site();
    lock.lock();
  }
  for (const size_t operation : unfinished) {
    Ghost& ghost = check.freed[home][position_of(operation).track];
    if (operation >= ghost.operation) {
      ghost = {operation, site};
    }
  }
}

Operation::Operation() {
  ++open_operations;
}

Operation::~Operation() {
  --open_operations;
}

void Operation::touch(const at::Tensor& tensor, Access access, c10::Device device) {
  if (!checking || tensor.numel() == 0) {
    return;
  }
  const int64_t site = index_ ? kNoSite : call_site();
  const std::lock_guard lock(check_mutex);
  if (!index_) {
    const Track track = check.order.track_of(current_stream(device));
    Clock& clock = check.order.clock_of(track);
    const Position position = clock.advance(track);
    index_ = check.operations.size();
    check.operations.push_back({current_operator, site, position, clock});
  }
  add_use(tensor, access, *index_);
}

TORCH_LIBRARY_FRAGMENT(fsdp_sim, library) {
  library.def("start_check", start_check);
  library.def("stop_check", stop_check);
  library.def("operations", operations);
  library.def("happens_before", happens_before);
}

} // namespace sim::races
