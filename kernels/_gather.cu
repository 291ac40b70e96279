// The gather of a fused augmentation, for one key of one batch. It is compiled after the text of _gather.h.
extern "C" __global__ void gather_batch(const gather::Plan* __restrict__ plans, const float* __restrict__ numbers,
                                        void* __restrict__ out, int type, int channels, int depth, int height,
                                        int width, int blocks_each) {
  const int sample = blockIdx.x / blocks_each;
  const long long voxel = static_cast<long long>(blockIdx.x % blocks_each) * blockDim.x + threadIdx.x;
  if (voxel < static_cast<long long>(depth) * height * width)
    gather::gather_voxel(plans[sample], numbers, {channels, {depth, height, width}}, out, type, sample, voxel);
}
