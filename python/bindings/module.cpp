#include "module.hpp"

#include "kvferry/engine.hpp"
#include "values.hpp"

NB_MODULE(_core, module) {
  using namespace kvferry::python;
  nb::set_leak_warnings(false);  // Daemon threads and forked children keep objects to the end.
  translate_errors();
  module.def("version", &kvferry::version, "The release, such as 0.1.0.");
  bind_engine(module);
  bind_one_sided(module);
  bind_rooms(module);
  bind_embedding(module);
  bind_kv(module);
  bind_fanout(module);
  bind_gpu(module);
}
