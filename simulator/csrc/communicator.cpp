#include "communicator.h"

#include <ATen/ops/from_blob.h>
#include <ATen/ops/maximum.h>
#include <ATen/ops/minimum.h>
#include <ATen/ops/scalar_tensor.h>

#include <cstring>

#include "host_view.h"

namespace sim {
namespace {

using c10d::ReduceOp;

// The elements in the order in which they lie in memory, which is what NCCL moves.
at::Tensor in_memory_order(const at::Tensor& tensor) {
  return tensor.as_strided({tensor.numel()}, {1});
}

at::Tensor pack(const at::Tensor& tensor) {
  return !tensor.defined() || tensor.is_non_overlapping_and_dense() ? tensor : tensor.contiguous();
}

// Reads what `rank` sent as a tensor like `model`.
at::Tensor unpack(const at::Tensor& payload, const at::Tensor& model, int rank) {
  const size_t size = payload.defined() ? payload.nbytes() : 0;
  TORCH_CHECK_WITH(DistBackendError, size == model.nbytes(), "rank ", rank, " of the group sent ",
                   size, " bytes where ", model.nbytes(), " were expected");
  if (size == 0) {
    return model;
  }
  if (model.is_non_overlapping_and_dense()) {
    return at::from_blob(payload.data_ptr(), model.sizes(), model.strides(), model.options());
  }
  return at::from_blob(payload.data_ptr(), model.sizes(), model.options());
}

std::string describe(const ReduceOp& op, c10::ScalarType dtype) {
  static const std::map<ReduceOp::RedOpType, const char*> names{
      {ReduceOp::SUM, "SUM"}, {ReduceOp::AVG, "AVG"},         {ReduceOp::MIN, "MIN"},
      {ReduceOp::MAX, "MAX"}, {ReduceOp::PRODUCT, "PRODUCT"}, {ReduceOp::PREMUL_SUM, "PREMUL_SUM"}};
  const auto name = names.find(op.op_);
  TORCH_CHECK_VALUE(name != names.end(), "bitwise reductions are not available, as on NCCL");
  TORCH_CHECK_TYPE(op.op_ != ReduceOp::AVG || dtype != c10::kBool, "cannot average booleans");
  TORCH_CHECK_TYPE(op.op_ != ReduceOp::PREMUL_SUM || c10::isFloatingType(dtype),
                   "PREMUL_SUM needs a floating-point tensor");
  return std::string(name->second) + " of " + c10::toString(dtype);
}

// What each rank multiplies its input by. NCCL averages floats this way too, which spares fp16
// from overflow, and holds the factor in the tensor's dtype.
at::Tensor scale_factor(const ReduceOp& op, c10::ScalarType dtype, size_t ranks) {
  if (op.op_ == ReduceOp::AVG && c10::isFloatingType(dtype)) {
    return at::scalar_tensor(1.0 / static_cast<double>(ranks), dtype);
  }
  if (op.op_ != ReduceOp::PREMUL_SUM) {
    return {};
  }
  const auto* factor = static_cast<const c10d::NCCLPreMulSumSupplement*>(op.supplement_.get());
  TORCH_CHECK_VALUE(factor != nullptr, "PREMUL_SUM needs a factor");
  if (!factor->tensor_factor.defined()) {
    return at::scalar_tensor(factor->double_factor, dtype);
  }
  HostView view;
  return at::scalar_tensor(view.to_host(factor->tensor_factor, Access::kRead).item(), dtype);
}

at::Tensor combine(const at::Tensor& left, const at::Tensor& right, const ReduceOp& op) {
  switch (op.op_) {
    case ReduceOp::MIN:
      return at::minimum(left, right);
    case ReduceOp::MAX:
      return at::maximum(left, right);
    case ReduceOp::PRODUCT:
      return left.mul(right);
    default:
      return left.add(right);
  }
}

} // namespace

Communicator::Communicator(int rank, c10::IntArrayRef sockets, std::chrono::milliseconds timeout)
    : rank_(rank), timeout_(timeout), wire_(sockets), mailboxes_(sockets.size()) {}

std::vector<at::Tensor> Communicator::round(const std::string& label, int device,
                                            at::TensorList sends) {
  const auto lock = lock_open();
  const Deadline until = deadline();
  const std::string numbered = "collective " + std::to_string(++rounds_) + ", " + label;
  const int size = static_cast<int>(sends.size());
  for (int rank = 0; rank < size; ++rank) {
    wire_.post(rank, kCollectiveLane, {numbered, device, pack(sends[rank])});
  }
  wire_.flush(until);
  std::vector<Message> messages;
  for (int rank = 0; rank < size; ++rank) {
    messages.push_back(wire_.take(rank, kCollectiveLane, until));
  }

  std::vector<at::Tensor> payloads;
  for (int rank = 0; rank < size; ++rank) {
    TORCH_CHECK_WITH(DistBackendError, messages[rank].label == numbered,
                     "Mismatched collectives: rank ", rank_, " of the group is in ", numbered,
                     ", but rank ", rank, " is in ", messages[rank].label);
    for (int other = 0; other < rank && device >= 0; ++other) {
      TORCH_CHECK_WITH(DistBackendError, messages[other].device != messages[rank].device,
                       "Duplicate device: ranks ", other, " and ", rank,
                       " of the group both use sim:", messages[rank].device);
    }
    payloads.push_back(std::move(messages[rank].payload));
  }
  return payloads;
}

void Communicator::exchange(const std::string& label, int device, at::TensorList sends,
                            at::TensorList receives) {
  const std::vector<at::Tensor> payloads = round(label, device, sends);
  const int size = static_cast<int>(payloads.size());
  // This rank's own payload may lie in another rank's output, so it goes first.
  for (int step = 0; step < size; ++step) {
    const int rank = (rank_ + step) % size;
    const at::Tensor& output = receives[rank];
    if (!output.defined()) {
      continue;
    }
    const at::Tensor values = unpack(payloads[rank], output, rank);
    if (output.is_non_overlapping_and_dense() && output.numel() > 0) {
      std::memmove(output.data_ptr(), values.const_data_ptr(), output.nbytes());
    } else {
      output.copy_(values);
    }
  }
}

void Communicator::reduce(const std::string& label, int device, at::TensorList sends,
                          const at::Tensor& output, const ReduceOp& op) {
  const auto first = std::find_if(sends.begin(), sends.end(), std::mem_fn(&at::Tensor::defined));
  const c10::ScalarType dtype = first->scalar_type();
  const std::string full_label = label + ", " + describe(op, dtype);
  std::vector<at::Tensor> scaled = sends.vec();
  if (const at::Tensor factor = scale_factor(op, dtype, sends.size()); factor.defined()) {
    for (at::Tensor& tensor : scaled) {
      tensor = tensor.defined() ? tensor.mul(factor) : tensor;
    }
  }

  const std::vector<at::Tensor> payloads = round(full_label, device, scaled);
  if (!output.defined()) {
    return;
  }
  const at::Tensor flat = in_memory_order(output);
  at::Tensor result = unpack(payloads[0], flat, 0);
  for (size_t rank = 1; rank < payloads.size(); ++rank) {
    result = combine(result, unpack(payloads[rank], flat, static_cast<int>(rank)), op);
  }
  if (op.op_ == ReduceOp::AVG && !c10::isFloatingType(dtype)) {
    result = result.div(static_cast<int64_t>(payloads.size()), "trunc");
  }
  flat.copy_(result);
}

void Communicator::send(int rank, const at::Tensor& tensor) {
  const auto lock = lock_open();
  wire_.post(rank, kPointToPointLane, {"send", -1, in_memory_order(tensor).clone()});
}

void Communicator::finish_sends() {
  const auto lock = lock_open();
  wire_.flush(deadline());
}

uint64_t Communicator::next_ticket(int rank) {
  const auto lock = lock_open();
  return mailboxes_.at(rank).issued++;
}

bool Communicator::has_arrived(int rank, uint64_t ticket) {
  const auto lock = lock_open();
  const uint64_t taken = mailboxes_[rank].taken;
  return ticket < taken || wire_.has(rank, kPointToPointLane, ticket - taken + 1);
}

void Communicator::receive(int rank, uint64_t ticket, const at::Tensor& output) {
  const auto lock = lock_open();
  const Deadline until = deadline();
  Mailbox& mailbox = mailboxes_[rank];
  for (; mailbox.taken <= ticket; ++mailbox.taken) {
    mailbox.unclaimed[mailbox.taken] = wire_.take(rank, kPointToPointLane, until).payload;
  }
  const auto claimed = mailbox.unclaimed.extract(ticket);
  TORCH_CHECK_WITH(DistBackendError, !claimed.empty(), "this receive has already failed");
  output.copy_(unpack(claimed.mapped(), output, rank));
}

void Communicator::set_timeout(std::chrono::milliseconds timeout) {
  timeout_ = timeout;
}

void Communicator::close() {
  if (closed_.exchange(true)) {
    return;
  }
  std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock.owns_lock()) {
    wire_.hang_up(); // wakes the thread that waits in a collective
    lock.lock();
  }
  wire_.close();
}

std::unique_lock<std::mutex> Communicator::lock_open() {
  std::unique_lock lock(mutex_);
  TORCH_CHECK_WITH(DistBackendError, !closed_, "this process group was destroyed");
  return lock;
}

Deadline Communicator::deadline() const {
  return std::chrono::steady_clock::now() + timeout_.load();
}

} // namespace sim
