// The gather of a batch of plans. It is compiled after the text of _gather.h and _gather_thread.h.
// Each plan has `blocks_each` blocks of threads.
#define FASTCORE_TABLES                                                                         \
  const gather::Plan* __restrict__ plans, const gather::Instruction* __restrict__ instructions, \
      const float* __restrict__ numbers, int blocks_each

FASTCORE_VOXEL long long thread_within(int blocks) {
  return static_cast<long long>(blockIdx.x % blocks) * blockDim.x + threadIdx.x;
}

// These three have a thread for each output voxel. The first takes no separable plan.
extern "C" __global__ void gather_batch(FASTCORE_TABLES) {
  const gather::Job job = {plans[blockIdx.x / blocks_each], instructions, numbers, false};
  if (const long long voxel = thread_within(blocks_each); voxel < voxels_of(job.plan)) store_voxel(job, voxel);
}

extern "C" __global__ void gather_with_taps(FASTCORE_TABLES) {
  const gather::Job job = {plans[blockIdx.x / blocks_each], instructions, numbers};
  if (const long long voxel = thread_within(blocks_each); voxel < voxels_of(job.plan)) store_voxel(job, voxel);
}

extern "C" __global__ void gather_labels(FASTCORE_TABLES) {
  const gather::Job job = {plans[blockIdx.x / blocks_each], instructions, numbers};
  if (const long long voxel = thread_within(blocks_each); voxel < voxels_of(job.plan)) label_voxel(job, voxel);
}

// A thread for each of the summaries, whose shape is (plans, channels, parts).
extern "C" __global__ void gather_summaries(FASTCORE_TABLES, gather::Summary* __restrict__ summaries, int channels,
                                            int parts, int nonzero) {
  const int index = blockIdx.x / blocks_each;
  const long long thread = thread_within(blocks_each), each = static_cast<long long>(channels) * parts;
  const gather::Job job = {plans[index], instructions, numbers};
  if (thread < each) summaries[index * each + thread] = summarize(job, thread / parts, thread % parts, parts, nonzero);
}

// A thread for each of the `count` totals, which merges `fan_in` summaries.
extern "C" __global__ void gather_totals(const gather::Summary* __restrict__ summaries,
                                         gather::Summary* __restrict__ totals, long long count, int fan_in) {
  const long long thread = static_cast<long long>(blockIdx.x) * blockDim.x + threadIdx.x;
  if (thread < count) totals[thread] = merged(summaries + thread * fan_in, fan_in);
}
