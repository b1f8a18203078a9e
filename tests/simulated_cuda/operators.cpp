// One kernel that runs every CUDA operator on the host, under CUDA's rules.
#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <dlfcn.h>
#include <torch/library.h>

#include <set>

#include "device.h"

namespace simulated {
using at::Tensor;
using c10::Device;
using c10::IValue;
using c10::Stream;
using Stack = torch::jit::Stack;

// A GPU's bits do not depend on the host's thread count, so kernels run on one thread.
struct OneThread {
  template <class F>
  static F* symbol(const char* name) {
    return reinterpret_cast<F*>(dlsym(RTLD_DEFAULT, name));
  }
  static inline auto* get = symbol<int()>("omp_get_max_threads");
  static inline auto* set = symbol<void(int)>("omp_set_num_threads");
  static inline auto* set_mkl = symbol<int(int)>("MKL_Set_Num_Threads_Local");
  int threads = 0;
  int mkl_threads = 0;
  OneThread() {
    at::internal::lazy_init_num_threads();
    threads = get();
    if (set_mkl) mkl_threads = set_mkl(1);
    set(1);
  }
  ~OneThread() {
    set(threads);
    if (set_mkl) set_mkl(mkl_threads);
  }
};

Tensor on_host(const Tensor& t, bool writes) {
  if (!t.defined() || !t.is_cuda()) return t;
  auto& storage = t.storage();
  void* data = writes ? storage.mutable_data() : const_cast<void*>(storage.data());
  TORCH_CHECK(!t.numel() || data, "CUDA error: an illegal memory access was encountered");
  c10::DataPtr shared(
      data, new c10::Storage(storage), [](void* s) { delete static_cast<c10::Storage*>(s); },
      at::kCPU);
  c10::Storage view({}, storage.nbytes(), std::move(shared), c10::GetCPUAllocator(), true);
  auto alias = at::detail::make_tensor<c10::TensorImpl>(
      std::move(view), c10::DispatchKeySet(c10::DispatchKey::CPU), t.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(t.sizes(), t.strides(), t.storage_offset());
  return alias;
}

static Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType dtype) {
  return at::detail::empty_strided_generic(sizes, strides, c10::GetAllocator(CUDA),
                                           c10::DispatchKeySet(c10::DispatchKey::CUDA), dtype);
}

static Tensor on_device(const Tensor& t) {
  if (!t.defined()) return t;
  auto dense = t.is_non_overlapping_and_dense() ? t : t.contiguous();
  auto made = empty_strided(dense.sizes(), dense.strides(), t.scalar_type());
  if (t.numel()) memcpy(made.mutable_data_ptr(), dense.const_data_ptr(), dense.nbytes());
  return made;
}

// A kernel may have resized its output.
static void follow(const Tensor& t, const Tensor& alias) {
  if (!t.defined() || !t.is_cuda()) return;
  if (alias.storage().data() != t.storage().data()) {
    resize_storage(t.storage(), alias.storage().nbytes());
    if (t.storage().nbytes())
      memcpy(t.storage().mutable_data(), alias.storage().data(), t.storage().nbytes());
  }
  if (alias.sizes() != t.sizes() || alias.strides() != t.strides())
    t.unsafeGetTensorImpl()->set_sizes_and_strides(alias.sizes(), alias.strides(),
                                                   alias.storage_offset());
}

template <class F>
IValue map_tensors(const IValue& v, F f) {
  if (v.isTensor()) return f(v.toTensor());
  if (!v.isTensorList() && !v.isOptionalTensorList()) return v;
  c10::impl::GenericList mapped(v.toList().elementType());
  for (const IValue& item : v.toListRef()) mapped.push_back(map_tensors(item, f));
  return mapped;
}

using Names = const std::set<std::string>;
static Names UNTOUCHED = {"aten::as_strided", "aten::view",         "aten::_reshape_alias",
                          "aten::unfold",     "aten::view_as_real", "aten::view_as_complex",
                          "aten::resize_",    "aten::set_",         "aten::is_set_to"};
static Names SYNCING = {"aten::_local_scalar_dense",
                        "aten::nonzero",
                        "aten::masked_select",
                        "aten::equal",
                        "aten::_unique2",
                        "aten::unique_consecutive",
                        "aten::unique_dim",
                        "aten::bincount",
                        "torchvision::nms"};
static Names UNREPEATABLE = {"aten::_adaptive_avg_pool2d_backward",
                             "aten::_adaptive_avg_pool3d_backward",
                             "aten::adaptive_max_pool2d_backward",
                             "aten::avg_pool3d_backward",
                             "aten::fractional_max_pool2d_backward",
                             "aten::max_unpool2d",
                             "aten::upsample_linear1d_backward",
                             "aten::upsample_bilinear2d_backward",
                             "aten::upsample_bicubic2d_backward",
                             "aten::upsample_trilinear3d_backward",
                             "aten::_upsample_bicubic2d_aa_backward",
                             "aten::grid_sampler_2d_backward",
                             "aten::grid_sampler_3d_backward",
                             "aten::nll_loss2d_forward",
                             "aten::_ctc_loss_backward",
                             "aten::histc",
                             "aten::put_",
                             "aten::reflection_pad1d_backward",
                             "aten::reflection_pad3d_backward",
                             "torchvision::_roi_align_backward",
                             "torchvision::_roi_pool_backward",
                             "torchvision::_ps_roi_align_backward",
                             "torchvision::_deform_conv2d_backward"};

// The size of such a result depends on the data, so CUDA's kernel reads it on the host.
static bool indexes_by_mask(const std::string& name, const std::vector<IValue>& given) {
  if (name != "aten::index") return false;
  for (const IValue& index : given[1].toListRef()) {
    if (index.isTensor() && index.toTensor().is_cuda() &&
        index.toTensor().scalar_type() == at::kBool)
      return true;
  }
  return false;
}

static void run_on_host(const c10::OperatorHandle& op, Stack* stack) {
  check_process();
  const auto& schema = op.schema();
  const auto& name = schema.name();
  const auto& declared = schema.arguments();
  const size_t first = stack->size() - declared.size();
  const std::vector<IValue> given(stack->begin() + first, stack->end());
  const bool copies = name == "aten::copy_";

  // CUDA's rule is one device, apart from CPU scalars that are only read, and CPU indices.
  std::optional<Device> device, other;
  for (size_t n = 0; n < given.size(); n++) {
    bool writes = declared[n].alias_info() && declared[n].alias_info()->isWrite();
    if (given[n].isDevice() && given[n].toDevice().is_cuda()) device = given[n].toDevice();
    map_tensors(given[n], [&](const Tensor& t) {
      if (!t.defined()) return t;
      bool may_be_host =
          given[n].isOptionalTensorList() || (t.dim() == 0 && !writes && !given[n].isList());
      if (t.is_cuda() && !device)
        device = t.device();
      else if (t.is_cuda() ? t.device() != *device : !may_be_host)
        other = t.device();
      return t;
    });
  }
  TORCH_CHECK(!other || copies,
              "Expected all tensors to be on the same device, but found at least two devices, ",
              *device, " and ", *other, "! (in ", name, ")");
  c10::OptionalDeviceGuard guard(device && device->has_index() ? device : std::nullopt);
  if (UNTOUCHED.count(name)) return op.callBoxedForDispatchKey(c10::DispatchKey::CPU, *stack);
  if (UNREPEATABLE.count(name)) at::globalContext().alertNotDeterministic(name);
  if (SYNCING.count(name) || indexes_by_mask(name, given) ||
      (copies && other && other->is_cpu() && !given[2].toBool()))
    host_sync();
  state().launches++;
  if (copies && other && other->is_cpu()) {
    const Tensor& target = given[0].toTensor();
    (target.is_cpu() ? state().to_host : state().from_host) += target.nbytes();
    state().copies++;
  }

  std::vector<std::pair<Tensor, Tensor>> written;
  for (size_t n = 0; n < given.size(); n++) {
    bool writes = declared[n].alias_info() && declared[n].alias_info()->isWrite();
    auto& slot = (*stack)[first + n];
    slot = map_tensors(given[n], [&](const Tensor& t) {
      auto alias = on_host(t, writes || declared[n].name().rfind("running_", 0) == 0);
      if (writes) written.emplace_back(t, alias);
      return alias;
    });
    if (slot.isDevice()) slot = Device(at::kCPU);
    if (declared[n].name() == "generator") {
      if (slot.isNone()) slot = default_generator(-1);
      TORCH_CHECK(is_device_generator(slot.toGenerator()),
                  "Expected a 'cuda' device type for generator but found 'cpu'");
    }
  }
  {
    OneThread one_thread;
    c10::impl::ExcludeDispatchKeyGuard below(c10::autocast_dispatch_keyset |
                                             c10::autograd_dispatch_keyset_with_ADInplaceOrView);
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  }
  for (auto& [t, alias] : written) follow(t, alias);
  for (size_t n = 0; n < schema.returns().size(); n++)
    (*stack)[first + n] = map_tensors((*stack)[first + n], [&](const Tensor& result) {
      for (auto& [t, alias] : written)
        if (alias.is_same(result)) return t;
      return on_device(result);
    });
}

static Tensor empty(at::IntArrayRef sizes, std::optional<at::ScalarType> dtype,
                    std::optional<at::Layout>, std::optional<Device> device, std::optional<bool>,
                    std::optional<at::MemoryFormat> format) {
  c10::DeviceGuard guard(*device);
  return at::detail::empty_generic(sizes, c10::GetAllocator(CUDA),
                                   c10::DispatchKeySet(c10::DispatchKey::CUDA),
                                   c10::dtype_or_default(dtype), format);
}

static Tensor empty_with_strides(at::IntArrayRef sizes, at::IntArrayRef strides,
                                 std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                                 std::optional<Device> device, std::optional<bool>) {
  c10::DeviceGuard guard(*device);
  return empty_strided(sizes, strides, c10::dtype_or_default(dtype));
}

TORCH_LIBRARY_IMPL(_, CUDA, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
}

TORCH_LIBRARY_IMPL(aten, CUDA, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_with_strides);
  m.impl("record_stream", [](Tensor&, Stream) {});
  // These have kernels for all devices, which would look for CUDA's own.
  for (auto* name :
       {"copy_", "convolution", "convolution_backward", "native_group_norm", "native_layer_norm"})
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
}
}  // namespace simulated
