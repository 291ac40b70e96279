// Runs the threads of the gather's GPU kernels one after another, so that their code can be tested without a GPU.
#include "gather_tables.h"
// It relies on _gather.h, which the line above includes.
#include "../kernels/_gather_thread.h"

namespace fastcore {
namespace {

void write_outputs(const py::tuple& packed, const py::list& outs, bool labels) {
  const GatherTables tables(packed);
  tables.check_outputs(outs, labels);
  for (const gather::Plan& plan : tables.plans) {
    const gather::Job job{plan, tables.instructions.data(), tables.numbers.data()};
    for (int voxel = 0; voxel < voxels_of(plan); ++voxel) labels ? label_voxel(job, voxel) : store_voxel(job, voxel);
  }
}

gather::Summary* summaries_in(const Tensor& tensor, int64_t count) {
  require(tensor.on_cpu && tensor.dtype == Dtype::f64 && tensor.aligned() && tensor.contiguous() &&
              tensor.numel == 5 * count,
          "summaries need a contiguous float64 CPU tensor with five numbers for each");
  return reinterpret_cast<gather::Summary*>(tensor.data);
}

void write_summaries(const py::tuple& packed, py::handle out, int channels, int parts, bool nonzero) {
  const GatherTables tables(packed);
  gather::Summary* to = summaries_in(Tensor(out), static_cast<int64_t>(tables.plans.size()) * channels * parts);
  for (const gather::Plan& plan : tables.plans) {
    const gather::Job job{plan, tables.instructions.data(), tables.numbers.data()};
    for (int channel = 0; channel < channels; ++channel)
      for (int part = 0; part < parts; ++part) *to++ = summarize(job, channel, part, parts, nonzero);
  }
}

void write_totals(py::handle summaries, py::handle totals, int count, int fan_in) {
  const gather::Summary* from = summaries_in(Tensor(summaries), static_cast<int64_t>(count) * fan_in);
  gather::Summary* to = summaries_in(Tensor(totals), count);
  for (int64_t index = 0; index < count; ++index) to[index] = merged(from + index * fan_in, fan_in);
}

const Binding binding([](py::module_& m) {
  m.def("gather_as_gpu", write_outputs);
  m.def("gather_summaries_as_gpu", write_summaries);
  m.def("gather_totals_as_gpu", write_totals);
});

}  // namespace
}  // namespace fastcore
