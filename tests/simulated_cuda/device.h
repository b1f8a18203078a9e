// What the files of the simulated device share.
#pragma once
#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <atomic>
#include <vector>

namespace simulated {
constexpr auto CUDA = c10::DeviceType::CUDA;

struct State {
  int sync_debug_mode = 0;
  int pid = 0;  // of the process that first used a device
  std::vector<int> visible;
  int64_t limit = 0;  // the bytes that may be allocated
  std::atomic<int64_t> allocated{0}, peak{0}, ooms{0}, host_syncs{0}, launches{0};
};
State& state();
void check_process();
void host_sync();
bool is_device_generator(const at::Generator& generator);
const std::vector<int>& visible();  // the machine's number for each device of this process
extern thread_local c10::DeviceIndex current;
const at::Generator& default_generator(c10::DeviceIndex index);
at::Tensor on_host(const at::Tensor& tensor, bool writes);  // a CPU tensor on the same memory
void resize_storage(const c10::Storage& storage, size_t bytes);
}  // namespace simulated
