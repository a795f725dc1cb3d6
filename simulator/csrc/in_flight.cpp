#include "in_flight.h"

#include <ATen/EmptyTensor.h>

#include <atomic>
#include <mutex>

#include "communicator.h"
#include "memory.h"

namespace sim::in_flight {
namespace {

struct Entry {
  std::shared_ptr<Communicator> comm;
  uint64_t round;
  std::vector<Span> outputs;
};

std::mutex entries_mutex;
std::vector<Entry>& entries = *new std::vector<Entry>(); // never destroyed, like the allocator
std::atomic<bool> any_entry{false};

template <typename Predicate>
void finish_where(const Predicate& chosen) {
  if (!any_entry) {
    return;
  }
  forget_finished();
  std::vector<Entry> waited;
  {
    const std::lock_guard lock(entries_mutex);
    std::copy_if(entries.begin(), entries.end(), std::back_inserter(waited), chosen);
  }
  for (const Entry& entry : waited) {
    entry.comm->finish(entry.round);
  }
  forget_finished();
}

} // namespace

Span::Span(const at::Tensor& tensor)
    : memory(memory_behind(tensor.storage())),
      begin(tensor.storage_offset() * tensor.itemsize()),
      end(at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(),
                                           tensor.storage_offset())) {}

void add(std::shared_ptr<Communicator> comm, uint64_t round, std::vector<Span> outputs) {
  const std::lock_guard lock(entries_mutex);
  entries.push_back({std::move(comm), round, std::move(outputs)});
  any_entry = true;
}

void finish_writes_to(const at::Tensor& tensor) {
  finish_where([&](const Entry& entry) {
    const Span touched(tensor);
    return std::ranges::any_of(entry.outputs, [&](const Span& output) {
      return output.memory.is_alias_of(touched.memory) && output.begin < touched.end &&
             touched.begin < output.end;
    });
  });
}

void finish_all() {
  finish_where([](const Entry& /*entry*/) { return true; });
}

void forget_finished() {
  const std::lock_guard lock(entries_mutex);
  std::erase_if(entries, [](const Entry& entry) { return entry.comm->is_over(entry.round); });
  any_entry = !entries.empty();
}

} // namespace sim::in_flight
