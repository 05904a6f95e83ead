// Each file's share of the module.
#pragma once

#include <nanobind/nanobind.h>

namespace kvferry::python {

void bind_engine(nanobind::module_& module);
void bind_one_sided(nanobind::module_& module);
void bind_rooms(nanobind::module_& module);
void bind_embedding(nanobind::module_& module);
void bind_kv(nanobind::module_& module);
void bind_fanout(nanobind::module_& module);
void bind_gpu(nanobind::module_& module);

}  // namespace kvferry::python
