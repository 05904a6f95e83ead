#include <nanobind/nanobind.h>
#include <nanobind/stl/string_view.h>

#include "kvferry/engine.hpp"

NB_MODULE(_core, module) { module.attr("__version__") = kvferry::version(); }
