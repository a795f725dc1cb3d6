// The process-group backend: NCCL's interface, checks and streams on top of a Communicator.
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/library.h>

#include "communicator.h"
#include "host_view.h"
#include "in_flight.h"
#include "work.h"

namespace sim {
namespace {

using c10d::OpType;
using Tensors = std::vector<at::Tensor>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;

template <typename T>
T& only(std::vector<T>& items) {
  TORCH_CHECK_VALUE(items.size() == 1, "expected one tensor or list, but got ", items.size());
  return items[0];
}

const at::Tensor& contiguous(const at::Tensor& tensor) {
  TORCH_CHECK_VALUE(tensor.is_contiguous(tensor.suggest_memory_format()),
                    "Tensors must be contiguous");
  return tensor;
}

const Tensors& contiguous(const Tensors& tensors) {
  for (const at::Tensor& tensor : tensors) {
    contiguous(tensor);
  }
  return tensors;
}

void check_same_dtype(at::TensorList tensors, const at::Tensor& model) {
  for (const at::Tensor& tensor : tensors) {
    TORCH_CHECK_TYPE(tensor.dtype() == model.dtype(), "the tensors of a collective must have the ",
                     "same type, but got ", tensor.dtype(), " and ", model.dtype());
  }
}

void check_operand(const at::Tensor& tensor, c10::Device device) {
  TORCH_CHECK_VALUE(tensor.is_privateuseone(), "Tensors must be on sim, but one is on ",
                    tensor.device());
  TORCH_CHECK_VALUE(tensor.device() == device, "Tensors must be on one device, but are on ", device,
                    " and ", tensor.device());
  TORCH_CHECK_TYPE(tensor.scalar_type() != c10::kShort, "int16 is not available, as on NCCL");
}

std::string sized(const char* name, const at::Tensor& tensor) {
  return std::string(name) + " of " + std::to_string(tensor.nbytes()) + " bytes";
}

std::string rooted(const char* name, const at::Tensor& tensor, int64_t root) {
  return sized(name, tensor) + " with root " + std::to_string(root);
}

class Backend final : public c10d::Backend {
 public:
  Backend(int rank, c10::IntArrayRef sockets, std::chrono::milliseconds timeout)
      : c10d::Backend(rank, static_cast<int>(sockets.size())),
        comm_(std::make_shared<Communicator>(rank, sockets, timeout)) {}

  const std::string getBackendName() const override {
    return "simccl";
  }

  void setTimeout(std::chrono::milliseconds timeout) override {
    comm_->set_timeout(timeout);
  }

  void shutdown() override {
    comm_->drain();
    abort();
  }

  void abort() override {
    comm_->close();
    in_flight::forget_finished();
  }

  WorkPtr barrier(const c10d::BarrierOptions& options) override {
    const c10::Stream stream = current_stream(resolve_device());
    comm_->exchange({"barrier", -1, options.asyncOp}, Tensors(size_), Tensors(size_));
    Remainder rest = rest_of_last_round({});
    rest.finish = [finish = rest.finish, before = record_event(stream)] {
      finish();
      host_waits(before);
    };
    if (!options.asyncOp) {
      rest.finish();
    }
    return c10::make_intrusive<Work>(rank_, OpType::BARRIER, stream, Tensors(), Tensors(),
                                     std::move(rest));
  }

  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    const at::Tensor& tensor = contiguous(only(tensors));
    const int64_t root = checked_rank(options.rootRank);
    const bool is_root = root == rank_;
    Call call(*this, tensor, options.asyncOp);
    comm_->exchange(call.info(rooted("broadcast", tensor, root)),
                    is_root ? for_all(call.read(tensor)) : Tensors(size_),
                    is_root ? Tensors(size_) : for_one(root, call.write(tensor)));
    return call.finish(OpType::BROADCAST, tensors);
  }

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    only(tensors);
    return all_reduce_each(tensors, options);
  }

  WorkPtr allreduce_coalesced(Tensors& tensors,
                              const c10d::AllreduceCoalescedOptions& options) override {
    return all_reduce_each(tensors, options);
  }

  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    const at::Tensor& tensor = contiguous(only(tensors));
    const int64_t root = checked_rank(options.rootRank);
    Call call(*this, tensor, options.asyncOp);
    comm_->reduce(call.info(rooted("reduce", tensor, root)), for_one(root, call.read(tensor)),
                  root == rank_ ? call.write(tensor) : at::Tensor(), options.reduceOp);
    return call.finish(OpType::REDUCE, tensors);
  }

  WorkPtr allgather(std::vector<Tensors>& lists, Tensors& inputs,
                    const c10d::AllgatherOptions& options) override {
    const at::Tensor& input = contiguous(only(inputs));
    const Tensors& outputs = one_per_rank(only(lists), input);
    Call call(*this, input, options.asyncOp);
    comm_->exchange(call.info("all_gather"), for_all(call.read(input)), call.write(outputs));
    return call.finish(OpType::ALLGATHER, outputs);
  }

  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& options) override {
    return all_gather_each({output}, {input}, options);
  }

  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& options) override {
    return all_gather_each(outputs, inputs, options);
  }

  WorkPtr reduce_scatter(Tensors& outputs, std::vector<Tensors>& lists,
                         const c10d::ReduceScatterOptions& options) override {
    const at::Tensor& output = contiguous(only(outputs));
    Call call(*this, output, options.asyncOp);
    Tensors pieces = call.read(one_per_rank(only(lists), output));
    for (at::Tensor& piece : pieces) {
      piece = piece.contiguous();
    }
    comm_->reduce(call.info("reduce_scatter"), pieces, call.write(output), options.reduceOp);
    return call.finish(OpType::REDUCE_SCATTER, outputs);
  }

  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override {
    return reduce_scatter_each({output}, {input}, options);
  }

  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& options) override {
    return reduce_scatter_each(outputs, inputs, options);
  }

  WorkPtr gather(std::vector<Tensors>& lists, Tensors& inputs,
                 const c10d::GatherOptions& options) override {
    const at::Tensor& input = contiguous(only(inputs));
    const int64_t root = checked_rank(options.rootRank);
    const Tensors outputs = root == rank_ ? one_per_rank(only(lists), input) : Tensors();
    Call call(*this, input, options.asyncOp);
    comm_->exchange(call.info(rooted("gather", input, root)), for_one(root, call.read(input)),
                    root == rank_ ? call.write(outputs) : Tensors(size_));
    return call.finish(OpType::GATHER, outputs);
  }

  WorkPtr scatter(Tensors& outputs, std::vector<Tensors>& lists,
                  const c10d::ScatterOptions& options) override {
    const at::Tensor& output = contiguous(only(outputs));
    const int64_t root = checked_rank(options.rootRank);
    Call call(*this, output, options.asyncOp);
    comm_->exchange(call.info(rooted("scatter", output, root)),
                    root == rank_ ? call.read(one_per_rank(only(lists), output)) : Tensors(size_),
                    for_one(root, call.write(output)));
    return call.finish(OpType::SCATTER, outputs);
  }

  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& output_rows,
                        std::vector<int64_t>& input_rows,
                        const c10d::AllToAllOptions& options) override {
    c10d::checkSplitSizes(input_rows, contiguous(input), size_);
    c10d::checkSplitSizes(output_rows, contiguous(output), size_);
    Call call(*this, input, options.asyncOp);
    comm_->exchange(call.info("all_to_all"), split_rows(call.read(input), input_rows),
                    split_rows(call.write(output), output_rows));
    return call.finish(OpType::ALLTOALL_BASE, {output});
  }

  WorkPtr alltoall(Tensors& outputs, Tensors& inputs,
                   const c10d::AllToAllOptions& options) override {
    Call call(*this, inputs.at(0), options.asyncOp);
    comm_->exchange(call.info("all_to_all"),
                    call.read(contiguous(one_per_rank(inputs, inputs[0]))),
                    call.write(contiguous(one_per_rank(outputs, inputs[0]))));
    return call.finish(OpType::ALLTOALL, outputs);
  }

  // As on NCCL, tags are ignored: sends and receives match in order.
  WorkPtr send(Tensors& tensors, int rank, int /*tag*/) override {
    Call call(*this, dense(only(tensors)), /*async=*/true);
    comm_->send(checked_rank(rank), call.read(tensors[0]));
    return call.finish(OpType::SEND, tensors, {nullptr, [comm = comm_] { comm->finish_sends(); }});
  }

  WorkPtr recv(Tensors& tensors, int rank, int /*tag*/) override {
    const at::Tensor& tensor = dense(only(tensors));
    Call call(*this, tensor, /*async=*/true);
    const uint64_t ticket = comm_->next_ticket(checked_rank(rank));
    const auto is_ready = [=, comm = comm_] { return comm->has_arrived(rank, ticket); };
    const auto finish = [=, comm = comm_] {
      HostView view;
      comm->receive(rank, ticket, view.to_host(tensor, Access::kWrite));
    };
    return call.finish(OpType::RECV, tensors, {is_ready, finish});
  }

  bool supportsCoalescing() const override {
    return true;
  }

  void startCoalescing() override {
    batch_.emplace();
  }

  WorkPtr endCoalescing() override {
    TORCH_CHECK(batch_, "coalescing was not started");
    const std::vector<WorkPtr> batch = *std::exchange(batch_, std::nullopt);
    const auto is_ready = [batch] {
      return std::all_of(batch.begin(), batch.end(), std::mem_fn(&c10d::Work::isCompleted));
    };
    const auto finish = [batch] {
      for (const WorkPtr& work : batch) {
        work->wait();
      }
    };
    return c10::make_intrusive<Work>(rank_, OpType::COALESCED, own_stream(resolve_device()),
                                     Tensors(), Tensors(), Remainder{is_ready, finish});
  }

 private:
  // One call of a collective. An asynchronous one runs on the group's own stream, after the work
  // that is on the current stream; any other runs on the current stream.
  class Call {
   public:
    Call(Backend& backend, const at::Tensor& first, bool async)
        : backend_(backend), async_(async) {
      check_operand(first, first.device());
      const c10::Stream caller = current_stream(first.device());
      const c10::Stream stream = async ? backend.own_stream(first.device()) : caller;
      stream_waits(stream, record_event(caller));
      on_stream_.emplace(stream);
    }

    RoundInfo info(std::string label) const {
      return {std::move(label), on_stream_->current_device().index(), async_};
    }

    at::Tensor read(const at::Tensor& tensor) {
      inputs_.push_back(tensor);
      return open(tensor, Access::kRead);
    }

    at::Tensor write(const at::Tensor& tensor) {
      at::Tensor host = open(tensor, Access::kWrite);
      written_.emplace_back(tensor);
      return host;
    }

    Tensors read(const Tensors& tensors) {
      return c10::fmap(tensors, [&](const at::Tensor& tensor) { return read(tensor); });
    }

    Tensors write(const Tensors& tensors) {
      return c10::fmap(tensors, [&](const at::Tensor& tensor) { return write(tensor); });
    }

    WorkPtr finish(OpType type, Tensors outputs, Remainder remainder = {}) {
      if (async_ && !remainder.finish) {
        remainder = backend_.rest_of_last_round(std::move(written_));
      }
      WorkPtr work = c10::make_intrusive<Work>(backend_.rank_, type, on_stream_->current_stream(),
                                               std::move(inputs_), std::move(outputs),
                                               std::move(remainder));
      if (backend_.batch_) {
        backend_.batch_->push_back(work);
      }
      return async_ ? work : WorkPtr(); // NCCL gives no handle for a synchronous call either
    }

   private:
    at::Tensor open(const at::Tensor& tensor, Access access) {
      check_operand(tensor, on_stream_->current_device());
      return view_.to_host(tensor, access);
    }

    Backend& backend_;
    const bool async_;
    std::optional<c10::StreamGuard> on_stream_;
    HostView view_;
    Tensors inputs_;
    std::vector<in_flight::Span> written_;
  };

  Remainder rest_of_last_round(std::vector<in_flight::Span> written) {
    const uint64_t round = comm_->last_round();
    in_flight::add(comm_, round, std::move(written));
    const auto finish = [round, comm = comm_] {
      comm->finish(round);
      in_flight::forget_finished();
    };
    return {[round, comm = comm_] { return comm->can_finish(round); }, finish, /*is_round=*/true};
  }

  WorkPtr all_reduce_each(const Tensors& tensors, const c10d::AllreduceOptions& options) {
    check_same_dtype(contiguous(tensors), tensors.at(0));
    Call call(*this, tensors[0], options.asyncOp);
    for (const at::Tensor& tensor : tensors) {
      const at::Tensor host = call.write(tensor);
      comm_->reduce(call.info(sized("all_reduce", tensor)), for_all(host), host,
                    options.reduceOp);
    }
    return call.finish(OpType::ALLREDUCE, tensors);
  }

  WorkPtr all_gather_each(const Tensors& outputs, const Tensors& inputs,
                          const c10d::AllgatherOptions& options) {
    Call call(*this, inputs.at(0), options.asyncOp);
    for (size_t i = 0; i < inputs.size(); ++i) {
      const Tensors slots = split_evenly(call.write(outputs.at(i)), inputs[i]);
      comm_->exchange(call.info(sized("all_gather", inputs[i])), for_all(call.read(inputs[i])),
                      slots);
    }
    return call.finish(OpType::_ALLGATHER_BASE, outputs);
  }

  WorkPtr reduce_scatter_each(const Tensors& outputs, const Tensors& inputs,
                              const c10d::ReduceScatterOptions& options) {
    Call call(*this, inputs.at(0), options.asyncOp);
    for (size_t i = 0; i < inputs.size(); ++i) {
      const Tensors pieces = split_evenly(call.read(inputs[i]), outputs.at(i));
      comm_->reduce(call.info(sized("reduce_scatter", inputs[i])), pieces,
                    call.write(outputs[i]), options.reduceOp);
    }
    return call.finish(OpType::_REDUCE_SCATTER_BASE, outputs);
  }

  c10::Stream own_stream(c10::Device device) {
    const std::lock_guard lock(streams_mutex_);
    return streams_.try_emplace(device.index(), new_stream(device)).first->second;
  }

  int checked_rank(int64_t rank) const {
    TORCH_CHECK_VALUE(rank >= 0 && rank < size_, "invalid rank ", rank, " in a group of ", size_);
    return static_cast<int>(rank);
  }

  static const at::Tensor& dense(const at::Tensor& tensor) {
    TORCH_CHECK_VALUE(tensor.is_non_overlapping_and_dense(),
                      "Tensors to send or receive must be dense and must not overlap themselves");
    return tensor;
  }

  const Tensors& one_per_rank(const Tensors& tensors, const at::Tensor& model) const {
    TORCH_CHECK_VALUE(std::ssize(tensors) == size_, "expected a list of ", size_,
                      " tensors, but got ", tensors.size());
    check_same_dtype(tensors, model);
    return tensors;
  }

  Tensors for_all(const at::Tensor& tensor) const {
    return Tensors(size_, tensor);
  }

  Tensors for_one(int64_t rank, const at::Tensor& tensor) const {
    Tensors tensors(size_);
    tensors[rank] = tensor;
    return tensors;
  }

  // Cuts the memory of `whole` into one flat piece for each rank, each the size of `shard`.
  Tensors split_evenly(const at::Tensor& whole, const at::Tensor& shard) const {
    check_same_dtype(contiguous(whole), contiguous(shard));
    TORCH_CHECK_VALUE(whole.numel() == shard.numel() * size_, "the full tensor must have ", size_,
                      " times the ", shard.numel(), " elements of a shard, not ", whole.numel());
    return whole.as_strided({size_, shard.numel()}, {shard.numel(), 1}).unbind();
  }

  Tensors split_rows(const at::Tensor& whole, const std::vector<int64_t>& rows) const {
    return rows.empty() ? whole.tensor_split(size_) : whole.split_with_sizes(rows);
  }

  const std::shared_ptr<Communicator> comm_;
  std::mutex streams_mutex_;
  std::map<c10::DeviceIndex, c10::Stream> streams_;
  std::optional<std::vector<WorkPtr>> batch_; // the calls since coalescing started
};

// Python cannot receive a backend from an operator, but it can fetch one from a group.
void attach_backend(const c10::intrusive_ptr<c10d::ProcessGroup>& group, c10::IntArrayRef sockets,
                    int64_t timeout_ms) {
  group->setBackend(kSim, c10d::ProcessGroup::BackendType::CUSTOM,
                    c10::make_intrusive<Backend>(group->getRank(), sockets,
                                                 std::chrono::milliseconds(timeout_ms)));
}

} // namespace

TORCH_LIBRARY_FRAGMENT(fsdp_sim, library) {
  library.def("attach_backend", attach_backend);
}

} // namespace sim
