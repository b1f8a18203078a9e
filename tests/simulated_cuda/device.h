// What the files of the simulated device share.
#pragma once
#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <atomic>
#include <functional>
#include <vector>

namespace simulated {
constexpr auto CUDA = c10::DeviceType::CUDA;
constexpr int MOST_CARDS = 16;

struct State {
  int sync_debug_mode = 0;
  int pid = 0;  // of the process that first used a device
  std::vector<int> visible;
  int64_t capacity = 0;  // of a card
  int64_t limit = 0;     // the bytes that this process may allocate
  std::atomic<int64_t> allocated{0}, peak{0}, allocations{0}, ooms{0}, emptied{0};
  std::atomic<int64_t> host_syncs{0}, launches{0}, copies{0}, to_host{0}, from_host{0};
  std::atomic<int64_t> allocated_on[MOST_CARDS]{};
  std::function<void(int device, int64_t bytes)> on_oom;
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

// The memory of a card, which the processes of one command share.
bool reserve(c10::DeviceIndex index, int64_t bytes);  // false if they do not fit
void empty_cache();
int64_t reserved_on(c10::DeviceIndex index);  // by this process
int64_t used_on(c10::DeviceIndex index);      // by all processes
}  // namespace simulated
