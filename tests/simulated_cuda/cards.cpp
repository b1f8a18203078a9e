// The memory of the cards, in a file that the processes of one command share. As with CUDA's
// caching allocator, a process keeps the most that it has had allocated until it empties its cache.
#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <mutex>

#include "device.h"

namespace simulated {
struct Card {
  std::atomic<int64_t> peak;
  struct User {
    std::atomic<int64_t> pid, reserved;
  } users[255];
};
static std::mutex lock;                // between the threads of a process
static Card::User* own[MOST_CARDS] = {};

static Card& card(c10::DeviceIndex index) {
  static auto* cards = [] {
    const int file = open(getenv("SIMULATED_CUDA_CARDS"), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    const size_t size = MOST_CARDS * sizeof(Card);
    TORCH_CHECK(ftruncate(file, size) == 0, "SIMULATED_CUDA_CARDS cannot be written");
    return static_cast<Card*>(mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
  }();
  return cards[visible().at(index)];
}

static Card::User& user_of(c10::DeviceIndex index) {
  if (own[index]) return *own[index];
  for (auto& user : card(index).users) {
    int64_t last = user.pid;
    if (last && kill(last, 0) == 0) continue;
    if (!user.pid.compare_exchange_strong(last, getpid())) continue;
    user.reserved = 0;
    return *(own[index] = &user);
  }
  TORCH_CHECK(false, "Too many processes use this simulated card.");
}

int64_t reserved_on(c10::DeviceIndex index) { return own[index] ? own[index]->reserved.load() : 0; }

int64_t used_on(c10::DeviceIndex index) {
  int64_t total = 0;
  for (auto& user : card(index).users) {
    if (!user.pid) break;
    if (kill(user.pid, 0) == 0) total += user.reserved;
  }
  return total;
}

bool reserve(c10::DeviceIndex index, int64_t bytes) {
  std::lock_guard guard(lock);
  auto& reserved = user_of(index).reserved;
  const int64_t more = state().allocated_on[index] + bytes - reserved;
  if (more > 0) {
    reserved += more;  // before the check, so that two processes cannot take the same bytes
    const int64_t used = used_on(index);
    if (used > state().capacity) {
      reserved -= more;
      return false;
    }
    auto& peak = card(index).peak;
    for (int64_t seen = peak; seen < used && !peak.compare_exchange_weak(seen, used);) continue;
  }
  state().allocated_on[index] += bytes;
  return true;
}

void empty_cache() {
  std::lock_guard guard(lock);
  state().emptied++;
  for (int index = 0; index < MOST_CARDS; index++)
    if (own[index]) own[index]->reserved = state().allocated_on[index].load();
}
}  // namespace simulated
