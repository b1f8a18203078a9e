// The collectives of the device, on top of gloo, and the bindings for the Python half.
#include <pybind11/functional.h>
#include <torch/csrc/DynamicTypes.h>
#include <torch/csrc/utils/pybind.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include "device.h"

namespace c10d {
using at::Tensor;
using Tensors = std::vector<Tensor>;
using Lists = std::vector<Tensors>;
using Handle = c10::intrusive_ptr<Work>;

struct HostTimer final : Timer {  // DDP insists on one
  explicit HostTimer(c10::Device) {}
  std::optional<int64_t> measureDifference(Event, Event) override { return 0; }
};
C10_REGISTER_TYPED_CLASS(TimerRegistry, c10::kCUDA, HostTimer)

// Its future holds the device's tensors, where gloo's holds their aliases.
struct DeviceWork final : Work {
  Handle inner;
  Tensors outputs;
  DeviceWork(Handle inner, Tensors outputs)
      : inner(std::move(inner)), outputs(std::move(outputs)) {}
  bool isCompleted() override { return inner->isCompleted(); }
  bool wait(std::chrono::milliseconds timeout) override { return inner->wait(timeout); }
  Tensors result() override { return outputs; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    return inner->getFuture()->then(
        [outputs = outputs](c10::ivalue::Future& done) {
          done.value();  // raises the error of a failed collective
          return c10::IValue(outputs);
        },
        c10::ListType::ofTensors());
  }
};

struct Finished final : Work {
  bool isCompleted() override { return true; }
  bool wait(std::chrono::milliseconds) override { return true; }
};

// gloo with the device's tensors, or with `nccl` under NCCL's rules.
struct Relay final : Backend {
  c10::intrusive_ptr<Backend> gloo;
  bool nccl;
  int device = -1;
  Relay(c10::intrusive_ptr<Backend> gloo, bool nccl)
      : Backend(gloo->getRank(), gloo->getSize()), gloo(gloo), nccl(nccl) {}
  const std::string getBackendName() const override { return nccl ? "nccl" : "gloo"; }
  void setSequenceNumberForGroup() override { gloo->setSequenceNumberForGroup(); }
  uint64_t getSequenceNumberForGroup() override { return gloo->getSequenceNumberForGroup(); }

  void join(int index) {
    TORCH_CHECK(device < 0 || device == index, "This NCCL group ran on cuda:", device,
                " and now gets cuda:", index, ", which would hang.");
    if (std::exchange(device, index) >= 0) return;
    Tensors used = {at::zeros({16}, at::kInt)};
    used[0].data_ptr<int>()[simulated::visible().at(index)] = 1;
    gloo->allreduce(used)->wait();
    TORCH_CHECK(used[0].max().item<int>() == 1,
                "NCCL error: Duplicate GPU detected: two ranks are on one CUDA device.");
  }
  Tensor host(const Tensor& t) {
    if (nccl) {
      TORCH_CHECK(t.is_cuda(), "Tensors must be CUDA and dense");
      TORCH_CHECK(t.is_non_overlapping_and_dense(), "Tensors must be non-overlapping and dense");
      TORCH_CHECK(t.scalar_type() != at::kShort,
                  "Input tensor data type is not supported for NCCL process group: Short");
      join(t.device().index());
    }
    return simulated::on_host(t, true);
  }
  template <class T>
  std::vector<T> host(const std::vector<T>& items) {
    std::vector<T> aliases;
    for (auto& item : items) aliases.push_back(host(item));
    return aliases;
  }
  Handle of(Handle work, Tensors outputs) {
    if (outputs.empty() || !outputs[0].is_cuda()) return work;
    return c10::make_intrusive<DeviceWork>(work, outputs);
  }

#define ONE(name, Options)                             \
  Handle name(Tensors& t, const Options& o) override { \
    auto a = host(t);                                  \
    return of(gloo->name(a, o), t);                    \
  }
#define TWO(name, Out, In, Options, result)                  \
  Handle name(Out& out, In& in, const Options& o) override { \
    auto a = host(out);                                      \
    auto b = host(in);                                       \
    return of(gloo->name(a, b, o), result);                  \
  }
  ONE(broadcast, BroadcastOptions)
  ONE(allreduce, AllreduceOptions)
  ONE(allreduce_coalesced, AllreduceCoalescedOptions)
  ONE(reduce, ReduceOptions)
  TWO(allgather, Lists, Tensors, AllgatherOptions, out[0])
  TWO(gather, Lists, Tensors, GatherOptions, out.empty() ? Tensors() : out[0])
  TWO(scatter, Tensors, Lists, ScatterOptions, out)
  TWO(reduce_scatter, Tensors, Lists, ReduceScatterOptions, out)
  TWO(reduce_scatter_tensor_coalesced, Tensors, Tensors, ReduceScatterOptions, out)
  TWO(alltoall, Tensors, Tensors, AllToAllOptions, out)
  Tensor flat(const Tensor& t) {
    return nccl ? host(t).view(-1) : host(t);
  }  // gloo is strict about shapes
  Handle _allgather_base(Tensor& out, Tensor& in, const AllgatherOptions& o) override {
    auto a = flat(out);
    auto b = flat(in);
    return of(gloo->_allgather_base(a, b, o), {out});
  }
  Handle _reduce_scatter_base(Tensor& out, Tensor& in, const ReduceScatterOptions& o) override {
    auto a = flat(out);
    auto b = flat(in);
    return of(gloo->_reduce_scatter_base(a, b, o), {out});
  }
  Handle alltoall_base(Tensor& out, Tensor& in, std::vector<int64_t>& got,
                       std::vector<int64_t>& sent, const AllToAllOptions& o) override {
    auto a = host(out);
    auto b = host(in);
    return of(gloo->alltoall_base(a, b, got, sent, o), {out});
  }
  Handle allgather_into_tensor_coalesced(Tensors& out, Tensors& in,
                                         const AllgatherOptions& o) override {
    TORCH_CHECK(nccl || !in[0].is_cuda(),
                "gloo's coalesced all-gather would read a CUDA pointer on the host, and crash.");
    auto a = host(out);
    auto b = host(in);
    return of(gloo->allgather_into_tensor_coalesced(a, b, o), out);
  }
  Tensors for_peer(const Tensors& t) {
    TORCH_CHECK(nccl || !t[0].is_cuda(), "gloo cannot send or receive CUDA tensors.");
    return {simulated::on_host(t[0], true)};
  }
  // NCCL runs one message after the other, unless they are in a group.
  std::optional<std::vector<Handle>> group;
  bool supportsCoalescing() const override { return nccl; }
  void startCoalescing() override { group.emplace(); }
  Handle endCoalescing() override {
    for (auto& work : *group) work->wait();
    group.reset();
    return c10::make_intrusive<Finished>();
  }
  Handle in_order(Handle work) {
    if (!nccl) return work;
    if (group)
      group->push_back(work);
    else
      work->wait();
    return c10::make_intrusive<Finished>();
  }
  Handle send(Tensors& t, int peer, int tag) override {
    auto a = for_peer(t);
    return in_order(gloo->send(a, peer, tag));
  }
  Handle recv(Tensors& t, int peer, int tag) override {
    auto a = for_peer(t);
    return in_order(gloo->recv(a, peer, tag));
  }
  Handle barrier(const BarrierOptions& o) override {
    if (nccl)
      join(!o.device_ids.empty() ? o.device_ids[0]
           : device >= 0         ? device
                                 : getRank() % simulated::visible().size());
    BarrierOptions plain;
    plain.timeout = o.timeout;
    return gloo->barrier(plain);
  }
  void monitoredBarrier(const BarrierOptions& o, bool all) override {
    gloo->monitoredBarrier(o, all);
  }
};
}  // namespace c10d

PYBIND11_MODULE(_simulated_cuda, m) {
  namespace py = pybind11;
  using simulated::state;
  py::class_<c10d::Relay, c10d::Backend, c10::intrusive_ptr<c10d::Relay>>(m, "Relay")
      .def(py::init<c10::intrusive_ptr<c10d::Backend>, bool>())
      .def_property_readonly(
          "options", [](c10d::Relay& relay) { return py::object(py::cast(relay.gloo).attr("options")); });
  m.def("visible", [] { return simulated::visible(); });
  m.def("current_device", [] { return int(simulated::current); });
  m.def("set_device", [](int index) {
    c10::impl::getDeviceGuardImpl(c10::kCUDA)->setDevice({c10::kCUDA, c10::DeviceIndex(index)});
  });
  m.def("default_generator", [](int index) { return simulated::default_generator(index); });
  m.def("resize_storage", [](py::object storage, size_t bytes) {
    simulated::resize_storage(torch::createStorage(storage.ptr()), bytes);
  });
  m.def("set_up", [](int64_t capacity) {
    state().capacity = state().limit = capacity;
  });
  m.def("on_oom", [](std::function<void(int, int64_t)> call) { state().on_oom = call; });
  m.def("on_host", simulated::on_host);
  m.def("empty_cache", simulated::empty_cache);
  m.def("memory_on", [](int index) {
    return std::pair(state().allocated_on[index].load(), simulated::reserved_on(index));
  });
  m.def("used_on", [](int index) { return simulated::used_on(index); });
  m.def("set_limit", [](int64_t bytes) { state().limit = bytes; });
  m.def("reset_peak", [] { state().peak = state().allocated.load(); });
  m.def("set_sync_debug_mode", [](int mode) { state().sync_debug_mode = mode; });
  m.def("counters", [] {
    auto& s = state();
    return std::map<std::string, int64_t>{
        {"allocated", s.allocated},   {"peak", s.peak},
        {"allocations", s.allocations}, {"ooms", s.ooms},
        {"emptied", s.emptied},       {"host_syncs", s.host_syncs},
        {"launches", s.launches},     {"copies", s.copies},
        {"to_host", s.to_host},       {"from_host", s.from_host},
        {"sync_debug_mode", s.sync_debug_mode}};
  });
}
