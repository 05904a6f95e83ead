# The Python package. build/python is importable as it stands, and the component `python` is the wheel's share.
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind 3.1 REQUIRED CONFIG)

set(package ${CMAKE_CURRENT_BINARY_DIR}/kvferry)
file(MAKE_DIRECTORY ${package}/bin)
file(GLOB sources RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/kvferry CONFIGURE_DEPENDS kvferry/*.py* kvferry/py.typed)
foreach(source IN LISTS sources)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/kvferry/${source} ${package}/${source} SYMBOLIC)
endforeach()
file(CREATE_LINK ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/kvferry ${package}/bin/kvferry SYMBOLIC)

set(for_wheel COMPONENT python EXCLUDE_FROM_ALL)
# A wheel holds no links, so the library goes in once, under the name that the loader asks for.
install(PROGRAMS $<TARGET_FILE:kvferry> DESTINATION kvferry/lib RENAME $<TARGET_SONAME_FILE_NAME:kvferry> ${for_wheel})
install(TARGETS kvferry_command DESTINATION kvferry/bin ${for_wheel})

add_custom_target(kvferry_python)
add_dependencies(kvferry_python kvferry_command)

# kvferry_extension(NAME file...) makes the module kvferry.NAME. It sees only the installed API.
function(kvferry_extension name)
  set(target kvferry_python_${name})
  nanobind_add_module(${target} NB_SUPPRESS_WARNINGS NB_DOMAIN kvferry ${ARGN})
  target_link_libraries(${target} PRIVATE kvferry::kvferry fmt::fmt)
  set_target_properties(${target} PROPERTIES
    OUTPUT_NAME ${name} LIBRARY_OUTPUT_DIRECTORY ${package} INSTALL_RPATH $ORIGIN/lib)
  add_dependencies(kvferry_python ${target})
  install(TARGETS ${target} DESTINATION kvferry ${for_wheel})
endfunction()

kvferry_extension(_core
  bindings/embedding.cpp bindings/engine.cpp bindings/fanout.cpp bindings/gil.cpp bindings/gpu.cpp
  bindings/kv.cpp bindings/kv_layout.cpp bindings/lifetime.cpp bindings/memory.cpp bindings/module.cpp
  bindings/one_sided.cpp bindings/rooms.cpp bindings/tensor.cpp bindings/values.cpp)

# The drop-ins, and the hook that puts them in Mooncake's place.
kvferry_extension(mooncake bindings/gil.cpp bindings/mooncake.cpp)
target_compile_options(kvferry_python_mooncake PRIVATE -O2)
add_dependencies(kvferry_python tokenspeed_transfer_engine)
install(TARGETS tokenspeed_transfer_engine DESTINATION kvferry/lib ${for_wheel})
file(CREATE_LINK ${CMAKE_LIBRARY_OUTPUT_DIRECTORY} ${package}/lib SYMBOLIC)
foreach(name kvferry_mooncake.pth kvferry_mooncake_hook.py)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/site/${name} ${CMAKE_CURRENT_BINARY_DIR}/${name} SYMBOLIC)
  install(FILES site/${name} DESTINATION . ${for_wheel})
endforeach()

# What bench/python_overhead.py compares with.
add_executable(kvferry_calls EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/bench/calls.cpp)
target_link_libraries(kvferry_calls PRIVATE kvferry::kvferry)

# nanobind's own sources are not ours to keep free of warnings.
target_compile_options(nanobind-static PRIVATE -w)
