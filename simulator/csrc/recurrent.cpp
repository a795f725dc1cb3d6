// On an accelerator, LSTM and GRU call fused cells that have no CPU kernel. These are written in
// plain operators, above autograd, which derives their backward.
#include <torch/library.h>

#include "host_kernels.h"

namespace sim {
namespace {

at::Tensor with_bias(const at::Tensor& gates, const MaybeTensor& bias) {
  return present(bias) ? gates.add(*bias) : gates;
}

// The last result of each cell is a workspace, which only the fused backward would read.
std::tuple<at::Tensor, at::Tensor, at::Tensor> fused_lstm(
    const at::Tensor& input_gates, const at::Tensor& hidden_gates, const at::Tensor& cell,
    const MaybeTensor& input_bias, const MaybeTensor& hidden_bias) {
  const auto gates =
      with_bias(input_gates, input_bias).add(with_bias(hidden_gates, hidden_bias)).chunk(4, 1);
  const at::Tensor admit = gates[0].sigmoid(), keep = gates[1].sigmoid(), emit = gates[3].sigmoid();
  const at::Tensor next_cell = keep.mul(cell).add(admit.mul(gates[2].tanh()));
  return {emit.mul(next_cell.tanh()), next_cell, cell.new_empty({0})};
}

std::tuple<at::Tensor, at::Tensor> fused_gru(const at::Tensor& input_gates,
                                             const at::Tensor& hidden_gates,
                                             const at::Tensor& hidden,
                                             const MaybeTensor& input_bias,
                                             const MaybeTensor& hidden_bias) {
  const auto from_input = with_bias(input_gates, input_bias).chunk(3, 1);
  const auto from_hidden = with_bias(hidden_gates, hidden_bias).chunk(3, 1);
  const at::Tensor reset = from_input[0].add(from_hidden[0]).sigmoid();
  const at::Tensor keep = from_input[1].add(from_hidden[1]).sigmoid();
  const at::Tensor candidate = from_input[2].add(reset.mul(from_hidden[2])).tanh();
  return {candidate.add(keep.mul(hidden.sub(candidate))), hidden.new_empty({0})};
}

void register_cells(torch::Library& library) {
  library.impl("_thnn_fused_lstm_cell", fused_lstm);
  library.impl("_thnn_fused_gru_cell", fused_gru);
}

} // namespace

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, library) {
  register_cells(library);
}

// Inference mode skips the autograd key.
TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  register_cells(library);
}

} // namespace sim
