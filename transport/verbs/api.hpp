// libibverbs as a table of functions, so that one build starts on machines without it.
#pragma once

#include <infiniband/verbs.h>

#include <filesystem>
#include <memory>
#include <string>

namespace kvferry::verbs {

/// Posting, polling and arming are missing because they are header inlines that jump through the context.
struct Api {
  decltype(&ibv_fork_init) fork_init = nullptr;
  decltype(&ibv_get_device_list) get_device_list = nullptr;
  decltype(&ibv_free_device_list) free_device_list = nullptr;
  decltype(&ibv_open_device) open_device = nullptr;
  decltype(&ibv_close_device) close_device = nullptr;
  decltype(&ibv_query_device) query_device = nullptr;
  /// Fills the attributes as far as `flags`.
  int (*query_port)(ibv_context*, std::uint8_t, ibv_port_attr*) = nullptr;
  decltype(&ibv_query_gid) query_gid = nullptr;
  decltype(&ibv_get_async_event) get_async_event = nullptr;
  decltype(&ibv_ack_async_event) ack_async_event = nullptr;
  decltype(&ibv_alloc_pd) alloc_pd = nullptr;
  decltype(&ibv_dealloc_pd) dealloc_pd = nullptr;
  decltype(&ibv_reg_mr) reg_mr = nullptr;
  decltype(&ibv_dereg_mr) dereg_mr = nullptr;
  decltype(&ibv_create_comp_channel) create_comp_channel = nullptr;
  decltype(&ibv_destroy_comp_channel) destroy_comp_channel = nullptr;
  decltype(&ibv_create_cq) create_cq = nullptr;
  decltype(&ibv_destroy_cq) destroy_cq = nullptr;
  decltype(&ibv_get_cq_event) get_cq_event = nullptr;
  decltype(&ibv_ack_cq_events) ack_cq_events = nullptr;
  decltype(&ibv_create_qp) create_qp = nullptr;
  decltype(&ibv_modify_qp) modify_qp = nullptr;
  decltype(&ibv_destroy_qp) destroy_qp = nullptr;
  decltype(&ibv_wc_status_str) wc_status_str = nullptr;
  decltype(&ibv_event_type_str) event_type_str = nullptr;

  /// Null in older libraries.
  decltype(&ibv_reg_mr_iova2) reg_mr_iova2 = nullptr;
  decltype(&ibv_reg_dmabuf_mr) reg_dmabuf_mr = nullptr;
  decltype(&ibv_is_fork_initialized) is_fork_initialized = nullptr;

  /// Where the kernel lists its devices, also those that the library cannot drive.
  std::filesystem::path kernel_devices = "/sys/class/infiniband";
};

/// Throws Error.
Api load_api(const std::string& library_name = "libibverbs.so.1");

template <class T>
struct Destroy {
  int (*function)(T*) = nullptr;
  void operator()(T* handle) const { function(handle); }
};

template <class T>
using Owned = std::unique_ptr<T, Destroy<T>>;

template <class T>
Owned<T> own(T* handle, int (*destroy)(T*)) {
  return Owned<T>(handle, {destroy});
}

/// The text of an errno value, which verbs calls return or leave behind.
std::string error_text(int error);
/// Throws Error.
void make_nonblocking(int descriptor);

}  // namespace kvferry::verbs
