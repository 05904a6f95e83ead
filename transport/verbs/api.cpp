#include "transport/verbs/api.hpp"

#include <fcntl.h>

#include <system_error>

#include "support/descriptor.hpp"
#include "support/library.hpp"

namespace kvferry::verbs {

Api load_api(const std::string& library_name) {
  const Library library(library_name);
  Api api;
  // Most names also exist at 1.0, with other structs.
  const auto bind = [&](auto& function, const char* symbol) {
    library.bind(function, symbol, "IBVERBS_1.1");
  };
  bind(api.fork_init, "ibv_fork_init");
  bind(api.get_device_list, "ibv_get_device_list");
  bind(api.free_device_list, "ibv_free_device_list");
  bind(api.open_device, "ibv_open_device");
  bind(api.close_device, "ibv_close_device");
  bind(api.query_device, "ibv_query_device");
  bind(api.query_port, "ibv_query_port");
  bind(api.query_gid, "ibv_query_gid");
  bind(api.get_async_event, "ibv_get_async_event");
  bind(api.ack_async_event, "ibv_ack_async_event");
  bind(api.alloc_pd, "ibv_alloc_pd");
  bind(api.dealloc_pd, "ibv_dealloc_pd");
  bind(api.reg_mr, "ibv_reg_mr");
  bind(api.dereg_mr, "ibv_dereg_mr");
  bind(api.create_cq, "ibv_create_cq");
  bind(api.destroy_cq, "ibv_destroy_cq");
  bind(api.get_cq_event, "ibv_get_cq_event");
  bind(api.ack_cq_events, "ibv_ack_cq_events");
  bind(api.create_qp, "ibv_create_qp");
  bind(api.modify_qp, "ibv_modify_qp");
  bind(api.destroy_qp, "ibv_destroy_qp");
  bind(api.wc_status_str, "ibv_wc_status_str");
  bind(api.event_type_str, "ibv_event_type_str");
  library.bind(api.create_comp_channel, "ibv_create_comp_channel", "IBVERBS_1.0");
  library.bind(api.destroy_comp_channel, "ibv_destroy_comp_channel", "IBVERBS_1.0");

  api.reg_mr_iova2 =
      reinterpret_cast<decltype(api.reg_mr_iova2)>(library.find("ibv_reg_mr_iova2", "IBVERBS_1.8"));
  api.reg_dmabuf_mr =
      reinterpret_cast<decltype(api.reg_dmabuf_mr)>(library.find("ibv_reg_dmabuf_mr", "IBVERBS_1.12"));
  api.is_fork_initialized = reinterpret_cast<decltype(api.is_fork_initialized)>(
      library.find("ibv_is_fork_initialized", "IBVERBS_1.13"));
  return api;
}

std::string error_text(int error) { return std::generic_category().message(error); }

void make_nonblocking(int descriptor) {
  if (fcntl(descriptor, F_SETFL, fcntl(descriptor, F_GETFL) | O_NONBLOCK) != 0) {
    throw_errno("make an RDMA event descriptor non-blocking");
  }
}

}  // namespace kvferry::verbs
