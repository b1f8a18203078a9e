// The memory, the devices and the generators of a "cuda" device in a CPU build of torch.
#include "device.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/alloc_cpu.h>
#include <unistd.h>

#include <algorithm>
#include <mutex>
#include <numeric>
#include <set>
#include <sstream>

namespace simulated {
using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

State& state() {
  static auto* one = new State;
  return *one;
}
thread_local DeviceIndex current = 0;  // as in CUDA, a new thread starts on device 0

// As in CUDA, CUDA_VISIBLE_DEVICES is read until the first use of a device.
const std::vector<int>& visible() {
  auto& ids = state().visible;
  if (state().pid) return ids;
  const int count = atoi(getenv("SIMULATED_CUDA_GPUS"));
  ids.resize(count);
  std::iota(ids.begin(), ids.end(), 0);
  if (const char* listed = getenv("CUDA_VISIBLE_DEVICES")) {
    ids.clear();
    std::istringstream words(listed);
    for (int id; words >> id && 0 <= id && id < count; words.ignore()) ids.push_back(id);
    if (std::set<int>(ids.begin(), ids.end()).size() < ids.size()) ids.clear();
  }
  return ids;
}

void check_process() {
  auto& pid = state().pid;
  TORCH_CHECK(!visible().empty(), "No CUDA GPUs are available");
  pid = pid ? pid : getpid();
  TORCH_CHECK(pid == getpid(), "Cannot re-initialize CUDA in forked subprocess.");
}

void host_sync() {
  state().host_syncs++;
  TORCH_CHECK(state().sync_debug_mode != 2, "called a synchronizing CUDA operation");
  if (state().sync_debug_mode == 1) TORCH_WARN("called a synchronizing CUDA operation");
}

// Memory. Each block starts with its size and its device, and is filled with NaN, as fresh GPU
// memory is not zero.
struct Allocator final : c10::Allocator {
  static void release(void* data) {
    if (!data) return;
    auto* block = static_cast<int64_t*>(data) - 8;
    state().allocated -= block[0];
    state().allocated_on[block[1]] -= block[0];
    c10::free_cpu(block);
  }
  c10::DataPtr allocate(size_t bytes) override {
    check_process();
    auto& s = state();
    void* data = nullptr;
    if (bytes) {
      if (s.allocated + int64_t(bytes) > s.limit || !reserve(current, bytes)) {
        s.ooms++;
        if (s.on_oom) s.on_oom(current, bytes);
        C10_THROW_ERROR(OutOfMemoryError, "CUDA out of memory.");
      }
      auto* block = static_cast<int64_t*>(c10::alloc_cpu(bytes + 64));
      block[0] = bytes;
      block[1] = current;
      s.allocations++;
      s.peak = std::max<int64_t>(s.peak, s.allocated += bytes);
      data = block + 8;
      memset(data, 0xFF, bytes);
    }
    return {data, data, release, Device(CUDA, current)};
  }
  c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, size_t n) const override {
    default_copy_data(to, from, n);
  }
} allocator;
REGISTER_ALLOCATOR(CUDA, &allocator)

// Devices, and one stream on each whose work is always finished.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return CUDA; }
  Device getDevice() const override { return {CUDA, current}; }
  Device exchangeDevice(Device d) const override {
    auto old = getDevice();
    setDevice(d);
    return old;
  }
  void setDevice(Device d) const override {
    TORCH_CHECK(d.index() < deviceCount(), "CUDA error: invalid device ordinal");
    uncheckedSetDevice(d);
  }
  void uncheckedSetDevice(Device d) const noexcept override {
    if (d.has_index()) current = d.index();
  }
  DeviceIndex deviceCount() const noexcept override { return visible().size(); }
  Stream getStream(Device d) const override {
    return Stream(Stream::DEFAULT, d.has_index() ? d : getDevice());
  }
  Stream getDefaultStream(Device d) const override { return getStream(d); }
  Stream getStreamFromGlobalPool(Device d, bool) const override { return getStream(d); }
  Stream getNewStream(Device d, int) const override { return getStream(d); }
  Stream exchangeStream(Stream s) const override { return s; }
  void record(void**, const Stream&, DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override { host_sync(); }
  void synchronizeEvent(void*) const override { host_sync(); }
  void synchronizeDevice(DeviceIndex) const override { host_sync(); }
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard)

// Each device has its own generator. They are CPU generators that are remembered as the device's.
static std::vector<at::Generator>& made_generators() {
  static auto* all = new std::vector<at::Generator>;
  return *all;
}
static at::Generator new_generator() {
  return made_generators().emplace_back(
      at::detail::createCPUGenerator(c10::detail::getNonDeterministicRandom()));
}
bool is_device_generator(const at::Generator& generator) {
  auto& made = made_generators();
  return std::count(made.begin(), made.end(), generator);
}
const at::Generator& default_generator(DeviceIndex index) {
  static auto* all = new std::vector<at::Generator>([] {
    std::vector<at::Generator> made;
    for (int n = 0; n < MOST_CARDS; n++) made.push_back(new_generator());
    return made;
  }());
  return all->at(index < 0 ? current : index);
}

void resize_storage(const c10::Storage& storage, size_t bytes) {
  c10::DeviceGuard guard(storage.device());
  auto fresh = allocator.allocate(bytes);
  if (auto n = std::min(bytes, storage.nbytes())) memcpy(fresh.get(), storage.data(), n);
  storage.set_data_ptr_noswap(std::move(fresh));
  storage.set_nbytes(bytes);
}

// Pinned memory is ordinary memory whose address is on a list.
struct PinnedAllocator final : c10::Allocator {
  static inline std::mutex lock;
  static inline auto* addresses = new std::set<const void*>;
  static void release(void* data) {
    std::lock_guard guard(lock);
    addresses->erase(data);
    c10::free_cpu(data);
  }
  static bool has(const void* data) {
    std::lock_guard guard(lock);
    return addresses->count(data);
  }
  c10::DataPtr allocate(size_t bytes) override {
    void* data = c10::alloc_cpu(bytes);
    std::lock_guard guard(lock);
    addresses->insert(data);
    return {data, data, &release, Device(c10::kCPU)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};
PinnedAllocator pinned_allocator;

}  // namespace simulated

namespace at {
struct CUDAHooks final : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  std::string showConfig() const override { return "  - a simulated CUDA device\n"; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return hasCUDA(); }
  bool hasCUDA() const override { return !simulated::visible().empty(); }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  int getNumGPUs() const override { return simulated::visible().size(); }
  DeviceIndex deviceCount() const override { return simulated::visible().size(); }
  DeviceIndex current_device() const override { return simulated::current; }
  DeviceIndex getCurrentDevice() const override { return simulated::current; }
  void deviceSynchronize(DeviceIndex) const override {}
  Device getDeviceFromPtr(void*) const override { return {kCUDA, simulated::current}; }
  Allocator* getPinnedMemoryAllocator() const override { return &simulated::pinned_allocator; }
  bool isPinnedPtr(const void* data) const override {
    return simulated::PinnedAllocator::has(data);
  }
  Allocator* getCUDADeviceAllocator() const override { return &simulated::allocator; }
  const Generator& getDefaultGenerator(DeviceIndex index) const override {
    return simulated::default_generator(index);
  }
  Generator getNewGenerator(DeviceIndex) const override { return simulated::new_generator(); }
};
REGISTER_CUDA_HOOKS(CUDAHooks)
}  // namespace at
