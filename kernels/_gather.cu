// The gather of a batch of plans, with a thread for each output voxel. It is compiled after the text of _gather.h.
extern "C" __global__ void gather_batch(const gather::Plan* __restrict__ plans,
                                        const gather::Instruction* __restrict__ instructions,
                                        const float* __restrict__ numbers, int blocks_each) {
  const gather::Plan& plan = plans[blockIdx.x / blocks_each];
  const long long voxel = static_cast<long long>(blockIdx.x % blocks_each) * blockDim.x + threadIdx.x;
  if (voxel < gather::voxels_of(plan)) gather::gather_voxel(plan, instructions, numbers, voxel);
}
