// A CUDA runtime, driver, cuBLAS, cuDNN and NCCL that describe an H100, count what they are asked for, and compute
// nothing. Preloaded under torch's CUDA build, it lets all host code run. Functions that are not here just succeed.
//
// Device memory is address space without content. Whatever is read back is zero, with one exception: the latest upload
// reads back unchanged until a kernel is launched. So a rank hears its own row of an exchanged table, and zeros from
// the others.
//
// With NULL_CUDA_HOST_MEMORY set, device memory is real, and copies to and from it are made. Kernels still do nothing:
// host_device.py does their work.
#include <dlfcn.h>
#include <driver_types.h>
#include <sys/mman.h>
#include <vector_types.h>

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <vector>

namespace {

constexpr int kOutOfMemory = 2, kInvalidValue = 1, kNotPermittedInCapture = 900, kCaptureInvalidated = 901;

// runtime.py reads these by the same names, in this order.
struct Counts {
  std::atomic<long> kernels, products, graph_launches, graph_captures, graph_nodes, syncs, copies, bad_launches,
      collectives, reduced_bytes, gathered_bytes, sent_bytes, misaligned_collectives, graph_signals, graph_waits,
      off_stream_launches, cudnn_launches;
};

// torch registers its kernels before this library's constructors would run, so state is made on first use.
struct State {
  std::mutex lock;
  std::map<char*, size_t> device_blocks, pinned_blocks;
  std::map<void*, bool> is_captured;  // by event
  size_t used = 0;
  const void* upload_address = nullptr;
  std::string upload;
  std::atomic<void*> capturing_stream{nullptr};
  std::atomic<bool> capture_is_broken{false};
  std::atomic<long> last_handle{0x1000};
};

State& state() {
  static State* instance = new State;
  return *instance;
}

bool has_host_memory() {
  static bool is_set = getenv("NULL_CUDA_HOST_MEMORY");
  return is_set;
}

size_t total_memory() {
  const char* megabytes = getenv("NULL_CUDA_MEGABYTES");
  return (megabytes ? atol(megabytes) : 81090) << 20;
}

int new_handle(void* out) {
  *static_cast<long*>(out) = state().last_handle += 16;
  return 0;
}

template <typename T, typename V>
int answer(T* out, V value) {
  if (out) *out = static_cast<T>(value);
  return 0;
}

bool holds(const std::map<char*, size_t>& blocks, const void* address) {
  std::lock_guard<std::mutex> guard(state().lock);
  auto after = blocks.upper_bound((char*)address);
  return after != blocks.begin() && address < std::prev(after)->first + std::prev(after)->second;
}

char* reserve(size_t bytes, int protection) {
  return (char*)mmap(nullptr, bytes + 1, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

int attribute(int which) {
  switch (which) {
    case cudaDevAttrMaxThreadsPerBlock: case cudaDevAttrMaxBlockDimX: case cudaDevAttrMaxBlockDimY: return 1024;
    case cudaDevAttrMaxBlockDimZ: return 64;
    case cudaDevAttrMaxGridDimX: return 2147483647;
    case cudaDevAttrMaxGridDimY: case cudaDevAttrMaxGridDimZ: return 65535;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 48 << 10;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return 227 << 10;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return 228 << 10;
    case cudaDevAttrWarpSize: case cudaDevAttrMaxBlocksPerMultiprocessor: return 32;
    case cudaDevAttrMaxRegistersPerBlock: case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
    case cudaDevAttrClockRate: return 1980000;
    case cudaDevAttrMultiProcessorCount: return 132;
    case cudaDevAttrMemoryClockRate: return 2619000;
    case cudaDevAttrGlobalMemoryBusWidth: return 5120;
    case cudaDevAttrL2CacheSize: return 50 << 20;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
    case cudaDevAttrComputeCapabilityMajor: return 9;
    default: return 0;
  }
}

// The driver's CUlaunchConfig begins alike.
struct LaunchShape {
  dim3 grid, block;
  size_t shared;
  void* stream;
};
thread_local LaunchShape pushed_shape;

}  // namespace

extern "C" {

Counts null_counts;

static int queue_work(std::atomic<long>& kind) {
  ++(state().capturing_stream ? null_counts.graph_nodes : kind);
  state().upload_address = nullptr;
  return 0;
}

static bool is_capturing(void* stream) { return stream && stream == state().capturing_stream; }

// A kernel on another stream than the one being captured would run at once, and be missing from every replay.
static int launch(dim3 grid, dim3 block, void* stream) {
  bool empty = !grid.x || !grid.y || !grid.z;
  null_counts.bad_launches += empty || grid.y > 65535 || grid.z > 65535 || block.x * block.y * block.z > 1024;
  null_counts.off_stream_launches += state().capturing_stream && !is_capturing(stream);
  return queue_work(null_counts.kernels);
}

// As on a GPU, waiting for a stream that is being captured is refused, and breaks the capture.
static int wait_for(void* stream = state().capturing_stream) {
  ++null_counts.syncs;
  if (!is_capturing(stream)) return 0;
  state().capture_is_broken = true;
  return kNotPermittedInCapture;
}

// The device.

int cudaGetDeviceCount(int* count) { return answer(count, 1); }
int cudaGetDevice(int* device) { return answer(device, 0); }
int cudaDriverGetVersion(int* version) { return answer(version, 13000); }
int cudaRuntimeGetVersion(int* version) { return answer(version, 13000); }
int cudaDeviceGetAttribute(int* value, int which, int) { return answer(value, attribute(which)); }
const char* cudaGetErrorName(int) { return "nullCudaError"; }
const char* cudaGetErrorString(int code) { return code == kOutOfMemory ? "out of memory" : "refused by the null runtime"; }

int cudaGetDeviceProperties(cudaDeviceProp* device, int) {
  *device = {};
  strcpy(device->name, "NULL H100 80GB HBM3");
  device->totalGlobalMem = total_memory();
  device->major = attribute(cudaDevAttrComputeCapabilityMajor);
  device->multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
  device->warpSize = attribute(cudaDevAttrWarpSize);
  device->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
  device->maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  device->maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor);
  device->sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  device->sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  device->sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  device->regsPerBlock = device->regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerBlock);
  device->l2CacheSize = attribute(cudaDevAttrL2CacheSize);
  device->memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth);
  for (int axis = 0; axis < 3; axis++) {
    device->maxThreadsDim[axis] = attribute(cudaDevAttrMaxBlockDimX + axis);
    device->maxGridSize[axis] = attribute(cudaDevAttrMaxGridDimX + axis);
  }
  return 0;
}

int cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long, int* status) {
  *function = dlsym(RTLD_DEFAULT, name);
  return answer(status, 0);
}

// Memory.

int cudaMalloc(char** address, size_t bytes) {
  std::lock_guard<std::mutex> guard(state().lock);
  if (state().used + bytes > total_memory()) return kOutOfMemory;
  int protection = has_host_memory() ? PROT_READ | PROT_WRITE : PROT_NONE;
  state().used += state().device_blocks[*address = reserve(bytes, protection)] = bytes;
  return 0;
}

int cudaFree(char* address) {
  std::lock_guard<std::mutex> guard(state().lock);
  if (auto block = state().device_blocks.extract(address)) {
    munmap(address, block.mapped() + 1);
    state().used -= block.mapped();
  }
  return 0;
}

int cudaHostAlloc(char** address, size_t bytes, unsigned) {
  std::lock_guard<std::mutex> guard(state().lock);
  *address = reserve(bytes, PROT_READ | PROT_WRITE);
  state().pinned_blocks[*address] = bytes;
  return 0;
}

int cudaMemGetInfo(size_t* free, size_t* total) {
  *total = total_memory();
  return answer(free, *total - state().used);
}

int cudaPointerGetAttributes(cudaPointerAttributes* found, void* address) {
  *found = {};
  found->devicePointer = address;
  if (holds(state().device_blocks, address)) found->type = cudaMemoryTypeDevice;
  if (holds(state().pinned_blocks, address)) found->type = cudaMemoryTypeHost;
  return 0;
}

int cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, void*) {
  ++(state().capturing_stream ? null_counts.graph_nodes : null_counts.copies);
  if (has_host_memory()) {
    if (kind != cudaMemcpyDeviceToDevice && !state().capturing_stream) memmove(to, from, bytes);
  } else if (kind == cudaMemcpyHostToDevice && bytes <= 1 << 20) {
    state().upload.assign((const char*)from, bytes);
    state().upload_address = to;
  } else if (kind == cudaMemcpyDeviceToHost) {
    bool unchanged = from == state().upload_address && bytes == state().upload.size();
    unchanged ? memcpy(to, state().upload.data(), bytes) : memset(to, 0, bytes);
  }
  return 0;
}

int cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  cudaMemcpyAsync(to, from, bytes, kind, nullptr);
  return wait_for();
}

// Streams and events.

int cudaDeviceSynchronize() { return wait_for(); }
int cudaStreamSynchronize(void* stream) { return wait_for(stream); }
int cudaEventSynchronize(void*) { return wait_for(); }
int cudaStreamCreate(void* stream) { return new_handle(stream); }
int cudaStreamCreateWithFlags(void* stream, unsigned) { return new_handle(stream); }
int cudaStreamCreateWithPriority(void* stream, unsigned, int) { return new_handle(stream); }
int cudaDeviceGetStreamPriorityRange(int* least, int* greatest) { return answer(least, 0) + answer(greatest, -3); }
int cudaEventCreate(void* event) { return new_handle(event); }
int cudaEventCreateWithFlags(void* event, unsigned) { return new_handle(event); }
int cudaEventElapsedTime(float* milliseconds, void*, void*) { return answer(milliseconds, 50); }

// Graphs. Only the stream that began a capture takes part in it.

int cudaStreamBeginCapture(void* stream, int) {
  ++null_counts.graph_captures;
  state().capturing_stream = stream;
  return stream ? 0 : kNotPermittedInCapture;
}

int cudaStreamEndCapture(void*, void* graph) {
  state().capturing_stream = nullptr;
  return state().capture_is_broken.exchange(false) ? kCaptureInvalidated : new_handle(graph);
}

int cudaStreamIsCapturing(void* stream, int* status) { return answer(status, is_capturing(stream)); }

int cudaStreamGetCaptureInfo(void* stream, int* status, unsigned long long* id, long* graph, ...) {
  return answer(status, is_capturing(stream)) + answer(id, null_counts.graph_captures.load()) + answer(graph, 0x10);
}

int cudaEventRecordWithFlags(void* event, void* stream, unsigned flags) {
  std::lock_guard<std::mutex> guard(state().lock);
  state().is_captured[event] = is_capturing(stream) && flags != cudaEventRecordExternal;
  null_counts.graph_signals += is_capturing(stream) && flags == cudaEventRecordExternal;
  return 0;
}

int cudaEventRecord(void* event, void* stream) { return cudaEventRecordWithFlags(event, stream, 0); }

// An event within a capture can be waited for only there, unless it is external.
int cudaStreamWaitEvent(void* stream, void* event, unsigned flags) {
  std::lock_guard<std::mutex> guard(state().lock);
  null_counts.graph_waits += is_capturing(stream) && flags == cudaEventWaitExternal;
  return state().is_captured[event] && !is_capturing(stream) ? kNotPermittedInCapture : 0;
}

int cudaGraphGetNodes(void*, void*, size_t* count) { return answer(count, null_counts.graph_nodes.load()); }
int cudaGraphInstantiateWithFlags(void* executable, ...) { return new_handle(executable); }
int cudaGraphLaunch(void*, void*) { return queue_work(null_counts.graph_launches); }

// torch's own kernels.

void* __cudaRegisterFatBinary(void*) { return &pushed_shape; }
int __cudaGetKernel(const void** kernel, const void* function) { return answer(kernel, function); }
int __cudaLaunchKernel(const void*, dim3 grid, dim3 block, void**, size_t, void* on) { return launch(grid, block, on); }
int cudaLaunchKernel(const void*, dim3 grid, dim3 block, void**, size_t, void* on) { return launch(grid, block, on); }
int cudaLaunchKernelExC(const cudaLaunchConfig_t* how, ...) { return launch(how->gridDim, how->blockDim, how->stream); }
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, ...) { return answer(blocks, 2); }

int __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void* stream) {
  pushed_shape = {grid, block, shared, stream};
  return 0;
}

int __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, void** stream) {
  const LaunchShape& shape = pushed_shape;
  return answer(grid, shape.grid) + answer(block, shape.block) + answer(shared, shape.shared) + answer(stream, shape.stream);
}

int cudaFuncGetAttributes(cudaFuncAttributes* kernel, const void*) {
  *kernel = {};
  kernel->maxThreadsPerBlock = 1024;
  kernel->numRegs = 32;
  kernel->ptxVersion = kernel->binaryVersion = 90;
  return 0;
}

// The driver, through which Triton loads and launches its kernels.

int cuDriverGetVersion(int* version) { return cudaDriverGetVersion(version); }
int cuDeviceGetCount(int* count) { return cudaGetDeviceCount(count); }
int cuDeviceGet(int* device, int index) { return answer(device, index); }
int cuDeviceGetAttribute(int* value, int which, int) { return answer(value, attribute(which)); }
int cuCtxGetDevice(int* device) { return cudaGetDevice(device); }
int cuCtxGetCurrent(void** context) { return answer(context, &state()); }
int cuDevicePrimaryCtxRetain(void** context, int) { return cuCtxGetCurrent(context); }
int cuDevicePrimaryCtxGetState(int, unsigned* flags, int* active) { return answer(flags, 0) + answer(active, 1); }
int cuGetErrorString(int code, const char** text) { return answer(text, cudaGetErrorString(code)); }
int cuModuleLoad(void* module, ...) { return new_handle(module); }
int cuModuleLoadData(void* module, ...) { return new_handle(module); }
int cuModuleLoadDataEx(void* module, ...) { return new_handle(module); }
int cuModuleGetFunction(void* function, ...) { return new_handle(function); }
int cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, ...) { return answer(blocks, 2); }
int cuLaunchKernelEx(const LaunchShape* shape, ...) { return launch(shape->grid, shape->block, shape->stream); }

int cuLaunchKernel(void*, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned, unsigned, unsigned, void* on) {
  return launch({x, y, z}, {threads, 1, 1}, on);
}

int cuFuncGetAttribute(int* value, int which, void*) {
  constexpr int kMostThreads = 0, kRegisters = 4;
  return answer(value, which == kMostThreads ? 1024 : which == kRegisters ? 32 : 0);
}

// Triton asks this of every argument, and so refuses a tensor that was left on the host.
int cuPointerGetAttribute(void** on_device, int, void* address) {
  *on_device = address;
  return holds(state().device_blocks, address) || holds(state().pinned_blocks, address) ? 0 : kInvalidValue;
}

// cuBLAS.

int cublasCreate_v2(void* handle) { return new_handle(handle); }
int cublasGetMathMode(void*, int* mode) { return answer(mode, 0); }
size_t cublasLtGetVersion() { return 130101; }
int cublasLtMatmulDescCreate(void* description, ...) { return new_handle(description); }
int cublasLtMatmulPreferenceCreate(void* preference) { return new_handle(preference); }
int cublasLtMatrixLayoutCreate(void* layout, ...) { return new_handle(layout); }
int cublasLtMatmul() { return queue_work(null_counts.products); }
int cublasGemmEx() { return queue_work(null_counts.products); }
int cublasSgemm_v2() { return queue_work(null_counts.products); }
int cublasGemmStridedBatchedEx() { return queue_work(null_counts.products); }

int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void* result, int* found) {
  memset(result, 0, 96);
  return answer(found, 1);
}

// cuDNN finds one plan for any graph, and so shows only that torch accepts the call.

int cudnnCreate(void* handle) { return new_handle(handle); }
size_t cudnnGetCudartVersion() { return 13000; }
int cudnnBackendCreateDescriptor(int, void* descriptor) { return new_handle(descriptor); }

int cudnnBackendExecute() {
  ++null_counts.cudnn_launches;
  return queue_work(null_counts.kernels);
}

int cudnnBackendGetAttribute(void*, int name, int type, long wanted, long* found, void* values) {
  constexpr int kInt64 = 3, kDescriptor = 15, kInt32 = 23, kKnobChoices = 302;
  bool is_number = type == kInt64 || type == kInt32;
  if (is_number && wanted) memset(values, 0, type == kInt64 ? 8 : 4);
  return answer(found, is_number || (type == kDescriptor && name != kKnobChoices));
}

// NCCL.

static long byte_count(size_t count, int type) {
  constexpr int kSizes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};
  return count * kSizes[type];
}

static int ranks() { return getenv("WORLD_SIZE") ? atoi(getenv("WORLD_SIZE")) : 1; }

// In a ring, a rank sends on each of the other ranks' shards once.
static int around_the_ring(long shard_bytes, std::atomic<long>& total) {
  ++null_counts.collectives;
  null_counts.misaligned_collectives += shard_bytes % 16 != 0;
  null_counts.sent_bytes += shard_bytes * (ranks() - 1);
  total += shard_bytes * ranks();
  return 0;
}

int ncclGetVersion(int* version) { return answer(version, 23007); }
int ncclCommInitRank(void* communicator, ...) { return new_handle(communicator); }
int ncclCommInitRankConfig(void* communicator, ...) { return new_handle(communicator); }
int ncclCommInitRankScalable(void* communicator, ...) { return new_handle(communicator); }
int ncclCommCount(void*, int* count) { return answer(count, ranks()); }
int ncclCommGetAsyncError(void*, int* error) { return answer(error, 0); }

int ncclReduceScatter(void*, void*, size_t count, int type, ...) {
  return around_the_ring(byte_count(count, type), null_counts.reduced_bytes);
}

int ncclAllGather(void*, void*, size_t count, int type, ...) {
  return around_the_ring(byte_count(count, type), null_counts.gathered_bytes);
}

// It is a reduce-scatter and then an all-gather.
int ncclAllReduce(void*, void*, size_t count, int type, ...) {
  ++null_counts.collectives;
  null_counts.reduced_bytes += byte_count(count, type);
  null_counts.sent_bytes += 2 * byte_count(count, type) * (ranks() - 1) / ranks();
  return 0;
}

int ncclBroadcast(void*, void*, size_t count, int type, ...) {
  ++null_counts.collectives;
  null_counts.sent_bytes += byte_count(count, type);
  return 0;
}

int ncclSend(void*, size_t count, int type, ...) {
  null_counts.sent_bytes += byte_count(count, type);
  return 0;
}

}  // extern "C"
